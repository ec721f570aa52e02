"""Decisions, as functions of state and a time. Nothing here reads a clock or does I/O."""
