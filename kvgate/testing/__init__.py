"""Checks that run in the caller's own process: `check_case`, `assert_close` and `capture`."""
