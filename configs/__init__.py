"""Default rules and example configs, shipped as package data."""
