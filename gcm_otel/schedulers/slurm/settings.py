"""How the actuator reaches a Slurm cluster."""

from .client import SlurmSettings


class SlurmConfig(SlurmSettings, tag="slurm", kw_only=True):
    cancel_jobs: bool = False
    """Whether a drain cancels the jobs that cannot be requeued. If not, they block the repair."""
