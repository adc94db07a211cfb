"""The oracle: what a cache write and paged attention mean, in float64 PyTorch."""
