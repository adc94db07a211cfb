"""The write of a step's keys and values to the cache, with or without RoPE."""
