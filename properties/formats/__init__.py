"""The formats of a KV cache. Each is a codec in one module."""
