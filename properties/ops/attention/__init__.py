"""Attention over a paged KV cache, and the step that the other cache operations build on."""
