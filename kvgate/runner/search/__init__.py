"""The commands that decide which cases to run: check, fuzz, replay and the survey of backends."""
