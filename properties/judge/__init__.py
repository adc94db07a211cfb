"""The comparison of a result with the oracle's, and the rule for when that proves it right."""
