"""The check of each of attention's properties, which calls the backend on a case and judges it."""
