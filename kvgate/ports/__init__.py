"""Gating a port: against its origin, on other GPUs, outside PyTorch, and inside a model."""
