"""Backends for kernels that kvgate knows, and the loader that finds any target."""
