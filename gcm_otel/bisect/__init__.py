"""Bisect diagnosis: find the node or the link behind a hang, an error or a slow job."""
