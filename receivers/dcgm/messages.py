"""What the agent asks of DCGM, and what either way in answers."""

import msgspec


class Read(msgspec.Struct, kw_only=True):
    bindings: str
    library_folder: str | None
    address: str
    unix_socket: bool
    interval: float
    timeout: float
    profiling: bool
    health: bool
    site_fields: list[int | str]
    xids_since_us: int = 0


class Xid(msgspec.Struct, frozen=True):
    code: int
    time_us: int | None = None
    """`None` from dcgm-exporter, which shows only the latest code."""
    gpu_instance: int | None = None
    compute_instance: int | None = None


class Instance(msgspec.Struct):
    """A MIG GPU instance."""

    numbers: dict[int, int | float] = {}
    uuids: dict[int, str] = {}
    """By compute instance."""


class Verdict(msgspec.Struct, frozen=True):
    result: int
    message: str = ""


class Device(msgspec.Struct, kw_only=True):
    """One GPU. Its values are in DCGM's units, by field id, and none is blank."""

    index: int
    texts: dict[int, str] = {}
    numbers: dict[int, int | float] = {}
    site: dict[str, int | float] = {}
    lost: bool = False
    instances: dict[int, Instance] = {}
    xids: list[Xid] = []
    health: dict[str, Verdict] = {}


class Survey(msgspec.Struct, kw_only=True):
    devices: list[Device] = []
    problems: list[str] = []
    """What was asked for and cannot be had."""
    no_profiling: str | None = None
    error: str | None = None
    reconnect: bool = False
    """The error may pass with a new connection."""
