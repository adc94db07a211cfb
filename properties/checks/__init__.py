"""Call a backend on a case, judge what it did, and explain a failure."""
