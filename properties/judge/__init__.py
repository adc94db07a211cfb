"""Whether an output is within what rounding explains."""
