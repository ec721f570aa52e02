"""Ties signals to the Slurm job or the Kubernetes container that they hit."""

from .processor import JobsProcessor
from .summary import JobSummary

__all__ = ["JobSummary", "JobsProcessor"]
