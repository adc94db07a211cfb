"""The indexer of sparse attention, which scores the cached keys and chooses the best."""
