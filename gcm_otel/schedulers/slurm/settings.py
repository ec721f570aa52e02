"""How the actuator reaches a Slurm cluster."""

from .client import SlurmSettings


class SlurmConfig(SlurmSettings, tag="slurm", kw_only=True):
    pass
