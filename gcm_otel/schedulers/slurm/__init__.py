"""Slurm, through its commands."""

from .client import NoAccounting, SlurmClient, SlurmSettings
from .model import Job, Node

__all__ = ["Job", "NoAccounting", "Node", "SlurmClient", "SlurmSettings"]
