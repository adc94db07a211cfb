"""How a step lies in memory: pages, layouts, strides and poison."""
