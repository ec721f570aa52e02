"""The `vms` processor."""

from .processor import VmsProcessor

__all__ = ["VmsProcessor"]
