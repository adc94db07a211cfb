"""The processes that run cases, and the messages that a run exchanges with them."""
