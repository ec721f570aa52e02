"""Built-in exporters: one for each destination."""
