"""What is tested, as plain values that every operation shares. Nothing here imports torch."""
