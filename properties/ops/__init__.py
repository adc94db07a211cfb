"""The operations that kvgate can check. Each has one folder."""
