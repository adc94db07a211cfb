"""vLLM's and SGLang's own backend classes as targets, driven as their servers drive them."""
