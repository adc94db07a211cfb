"""Which cases are drawn for each property."""
