"""Built-in receivers: one for each source of signals."""
