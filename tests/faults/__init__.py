"""Kernels that are wrong on purpose, and kernels that are right in different ways."""
