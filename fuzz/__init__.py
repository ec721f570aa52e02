"""Fuzzing on demand. See docs/fuzzing.md."""
