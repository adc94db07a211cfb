"""How a step of attention lies in memory: its pages, layouts, strides and poison."""
