"""The queries, keys and values of a case, before any paging."""
