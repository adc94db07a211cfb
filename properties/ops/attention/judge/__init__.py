"""Decide whether an attention output is within what rounding explains."""
