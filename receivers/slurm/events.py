"""The events of a Slurm cluster."""

from typing import ClassVar

from msgspec import field

from gcm_otel.signals import Payload


class NodeChange(Payload, kw_only=True):
    """A node left service or came back, or its state or reason changed while it was out."""

    event_name: ClassVar[str] = "gcm.slurm.node"

    node: str
    state: str = field(name="slurm.state")
    """As in `gcm.slurm.nodes`."""
    full_state: str = field(name="slurm.full_state")
    """Slurm's base state and flags, such as `mixed+drain`."""
    reason: str | None = field(name="slurm.reason", default=None)


class JobStart(Payload, kw_only=True):
    """A run of a Slurm job began. A requeued job has several, under one id."""

    event_name: ClassVar[str] = "gcm.job.start"

    id: str = field(name="job.id")
    array: str | None = field(name="job.array", default=None)
    user: str | None = field(name="job.user", default=None)
    account: str | None = field(name="job.account", default=None)
    partition: str | None = field(name="job.partition", default=None)
    name: str | None = field(name="job.name", default=None)
    run: str
    """The same in the start and the end of one run."""
    nodes: str
    """A hostlist."""
    gpus: int | None = None
    """Left out if the job has none, or Slurm keeps no account of GPUs."""
    wait: int | None = None
    """Seconds from being free to start until starting."""


class JobEnd(JobStart, kw_only=True):
    """A run of a Slurm job ended."""

    event_name: ClassVar[str] = "gcm.job.end"

    state: str
    """Slurm's, in lower case: `completed`, `failed`, `node_fail`, `requeued` and so on."""
    exit_code: int | None = None
    signal: int | None = None
    duration: int
    """Seconds from start to end."""
