"""What the API shows, kept apart from what is stored so that each can change alone."""

from datetime import UTC, datetime
from typing import Any, Self

import msgspec

from gcm_otel.actuator.model import AuditEvent, Origin, Repair, State
from gcm_otel.events import Action


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds, 3), UTC)


class View(msgspec.Struct, kw_only=True):
    @classmethod
    def of(cls, source: object, **given: Any) -> Self:
        """Takes each field that is not given from the source's attribute of that name."""
        for name in cls.__struct_fields__:
            value = given[name] if name in given else getattr(source, name)
            is_time = name == "at" or name.endswith("_at")
            given[name] = moment(value) if is_time and value is not None else value
        return cls(**given)


class FaultView(View, kw_only=True):
    """One of the requests behind a repair."""

    origin: Origin
    requested_by: str
    check: str
    xid: int | None
    action: Action
    evidence: dict[str, Any]
    received_at: datetime


class StepView(View, kw_only=True):
    at: datetime
    state: State
    actor: str
    note: str


class RepairView(View, kw_only=True):
    id: str
    cluster: str
    node: str
    action: Action
    state: State
    requested_by: str
    approved_by: str | None
    rule: str | None
    evidence: dict[str, Any]
    faults: list[FaultView]
    history: list[StepView]
    created_at: datetime
    updated_at: datetime


class RepairPage(msgspec.Struct):
    repairs: list[RepairView]
    next: str | None


class EventData(msgspec.Struct, kw_only=True):
    cluster: str
    node: str | None
    actor: str
    note: str
    repair: RepairView | None
    detail: dict[str, Any]


class CloudEvent(msgspec.Struct, kw_only=True):
    specversion: str = "1.0"
    id: str
    source: str
    type: str
    subject: str
    time: datetime
    datacontenttype: str = "application/json"
    data: EventData


def repair_view(repair: Repair) -> RepairView:
    return RepairView.of(
        repair,
        requested_by=repair.lead.requested_by,
        evidence=repair.lead.evidence,
        faults=[FaultView.of(fault) for fault in repair.faults],
        history=[StepView.of(step) for step in repair.history],
    )


def cloud_event(event: AuditEvent) -> CloudEvent:
    return CloudEvent(
        id=str(event.sequence),
        source=f"/gcm-otel/{event.cluster}",
        type=event.type,
        subject=event.node or event.cluster,
        time=moment(event.at),
        data=EventData(
            cluster=event.cluster,
            node=event.node,
            actor=event.actor,
            note=event.note,
            repair=None if event.repair is None else repair_view(event.repair),
            detail=event.detail,
        ),
    )
