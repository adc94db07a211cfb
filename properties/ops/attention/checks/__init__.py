"""What each of attention's properties does with a case: it calls the backend, and judges it."""
