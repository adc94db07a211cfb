"""The types that every layer shares. Importing them loads neither torch nor triton."""
