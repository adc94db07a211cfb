"""Gating a port: against its origin, on other chips, outside PyTorch, and inside a model."""
