"""Real models: their attention layers, and a table of those that are widely served."""
