"""Turn many failing cases into a few findings, and decide which of those are already known."""
