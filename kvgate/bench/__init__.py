"""Time kernels beside their peers, checking every output that is timed."""
