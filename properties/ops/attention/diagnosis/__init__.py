"""Explain why a shrunk case fails, in a kernel author's words."""
