"""The compressor of sparse attention, which makes one cache entry from each group of tokens."""
