"""The `kmsg` receiver."""

from .receiver import KmsgReceiver

__all__ = ["KmsgReceiver"]
