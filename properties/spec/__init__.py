"""What is tested, as plain values: cases, capabilities and batches. Nothing here imports torch."""
