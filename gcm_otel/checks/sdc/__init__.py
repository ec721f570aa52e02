"""A screen for silent data corruption. Only its child processes import PyTorch."""

from .screen import SdcScreen

__all__ = ["SdcScreen"]
