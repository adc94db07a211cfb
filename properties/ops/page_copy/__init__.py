"""The copy of whole pages within a cache, as engines make when a shared page is written."""
