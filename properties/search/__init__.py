"""Choose the cases of a run, for any operation."""
