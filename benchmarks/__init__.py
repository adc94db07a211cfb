"""Measurements of the gate itself. Run them from the root, as in `python -m benchmarks.soak`."""
