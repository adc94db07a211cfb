"""The merge of attention states that were computed over different keys."""
