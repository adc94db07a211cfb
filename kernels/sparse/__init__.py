"""Kernels for sparse attention, packed caches, context parallelism, indexers and compressors."""
