"""Built-in processors: one for each transformation."""
