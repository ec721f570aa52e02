"""Runs recorded faults through the real rules and decision code, on a virtual clock."""
