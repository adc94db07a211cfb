"""The numbers of a step before any paging: generated for a case, or read from a user's tensors."""
