"""FlashInfer-Bench's definitions and solutions as targets."""
