"""Subtasks on Slurm: a reservation as the lock, and one job for each group."""

from .launching import SlurmLauncher
from .settings import SlurmLauncherSettings

launcher = SlurmLauncher

__all__ = ["SlurmLauncherSettings", "launcher"]
