"""What the agent and its NVML child say to each other."""

import msgspec

from gcm_otel.gpu.reading import GpuReading

INIT = "nvmlInit"


class Read(msgspec.Struct):
    libraries: list[str]
    """Where to load NVML from; the first that loads is used."""
    skip: list[int] = []
    """The indices of GPUs to leave alone."""


class Survey(msgspec.Struct, kw_only=True):
    """The answer to `Read`."""

    gpus: list[GpuReading] = []
    """One for each GPU that the driver counts."""
    problems: dict[int, str] = {}
    """Why a GPU has no state, by index."""
    busy: list[int | None] = []
    """The GPUs (`None`: the driver itself) that an earlier request's call still holds."""
    absent: str | None = None
    error: str | None = None


class Xid(msgspec.Struct, frozen=True):
    pci: str
    code: int
    gpu_instance: int | None
    compute_instance: int | None


class XidNotice(msgspec.Struct):
    xid: Xid
    count: int
    time_ns: int
