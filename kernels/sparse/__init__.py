"""Lists of keys, packed rows, ranks, the indexer and the compressor."""
