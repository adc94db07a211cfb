"""FlashInfer-Bench: its definitions and solutions as targets, and a verdict as its trace."""
