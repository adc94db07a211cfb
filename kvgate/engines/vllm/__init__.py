"""vLLM's backend classes as targets."""
