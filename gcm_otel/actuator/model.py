"""What the actuator stores. Times are seconds since the epoch.

These structs are a stored format: give each new field a default.
"""

from enum import StrEnum
from typing import Any

import msgspec

from gcm_otel.events import Action, Health


class State(StrEnum):
    RECOMMENDED = "recommended"
    APPROVED = "approved"
    CORDONING = "cordoning"
    WAITING = "waiting"
    DRAINING = "draining"
    ACTING = "acting"
    VALIDATING = "validating"
    REJOINING = "rejoining"
    DONE = "done"
    FAILED = "failed"
    DISMISSED = "dismissed"

    @property
    def is_open(self) -> bool:
        return self not in (State.DONE, State.FAILED, State.DISMISSED)


class Origin(StrEnum):
    AGENT = "agent"
    EXTERNAL = "external"
    OPERATOR = "operator"


class Fault(msgspec.Struct, kw_only=True):
    """One request for a repair, with its evidence."""

    key: str
    """The idempotency key."""
    origin: Origin
    requested_by: str
    check: str
    """The alert, or the detector's check, that failed."""
    xid: int | None = None
    action: Action
    evidence: dict[str, Any]
    received_at: float
    alert_id: str | None = None
    boot_id: str | None = None
    hardware_id: str | None = None
    needs_load: bool = False
    job: dict[str, str] = {}


class Step(msgspec.Struct, kw_only=True):
    """A line of a repair's history."""

    at: float
    state: State
    actor: str
    note: str


class Repair(msgspec.Struct, kw_only=True):
    id: str
    cluster: str
    node: str
    action: Action
    state: State = State.RECOMMENDED
    faults: list[Fault]
    history: list[Step] = []
    approved_by: str | None = None
    rule: str | None = None
    created_at: float
    updated_at: float
    version: int = 0
    """Rises with every stored change."""

    @property
    def lead(self) -> Fault:
        """The first fault to ask for the heaviest action."""
        return max(self.faults, key=lambda fault: fault.action.weight)


class NodeRecord(msgspec.Struct, kw_only=True):
    """What a node's agent last said."""

    cluster: str
    node: str
    boot_id: str
    past_boots: list[str] = []
    hardware_id: str
    health: Health
    alerts: list[str] = []
    blind_spots: list[str] = []
    agent_version: str = ""
    seen_at: float
    sent_ns: int
    """When the agent sent it, by the node's clock."""


class AuditEvent(msgspec.Struct, kw_only=True):
    """An entry of the append-only audit, which is also the stream that subscribers read."""

    sequence: int = 0
    type: str
    at: float
    cluster: str
    node: str | None = None
    actor: str
    note: str
    repair: Repair | None = None
    """As it stood then, without its history."""
    detail: dict[str, Any] = {}
