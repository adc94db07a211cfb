"""What each property does with a case: call the backend, and assert."""
