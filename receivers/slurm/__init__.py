"""The `slurm` receiver."""

from .receiver import SlurmReceiver

__all__ = ["SlurmReceiver"]
