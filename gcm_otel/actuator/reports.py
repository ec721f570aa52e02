"""Takes in what agents send: heartbeats, alerts and repair requests."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from gcm_otel.actuator import intake
from gcm_otel.actuator.errors import Invalid, TooLarge
from gcm_otel.actuator.model import Fault, NodeRecord, Origin
from gcm_otel.actuator.store import Ledger
from gcm_otel.conventions import CLUSTER
from gcm_otel.events import Alert, Heartbeat, RepairOutcome, RepairRequest
from gcm_otel.signals import Event

PAST_BOOTS_KEPT = 16
MAX_ALERTS_PER_NODE = 2_000

_PAYLOADS: dict[str, type[Heartbeat | Alert | RepairRequest]] = {
    payload.event_name: payload for payload in (Heartbeat, Alert, RepairRequest)
}
_IDENTIFIER = re.compile(r"[!-~]{1,200}")


class Report(NamedTuple):
    cluster: str
    payload: Heartbeat | Alert | RepairRequest
    sent_ns: int

    @property
    def is_from_outside(self) -> bool:
        """A heartbeat from no node of the cluster, which only asks for news."""
        return isinstance(self.payload, Heartbeat) and not self.payload.cluster_member


def read_report(resource: dict[str, Any], event: Event) -> Report | None:
    """None for a record that is not for the actuator. Raises `Refusal` for a bad one."""
    kind = _PAYLOADS.get(event.name)
    if kind is None:
        return None
    cluster = resource.get(CLUSTER)
    if not isinstance(cluster, str):
        raise Invalid(f"{event.name}: the resource has no attribute {CLUSTER}")
    try:
        payload = kind.read(event)
    except msgspec.ValidationError as error:
        raise Invalid(f"{event.name}: {error}") from None
    if isinstance(payload, RepairRequest):
        if not payload.evidence:
            raise Invalid(f"{event.name}: no repair without evidence")
        intake.check_evidence(_fault(cluster, payload, 0))
        identifiers = [payload.request_id, payload.alert_id]
    elif isinstance(payload, Heartbeat):
        identifiers = payload.alerts + payload.requests
        if len(identifiers) > 2 * MAX_ALERTS_PER_NODE:
            raise TooLarge(f"{event.name}: a node may have {MAX_ALERTS_PER_NODE} alerts at most")
    else:
        identifiers = [payload.id]
        if len(msgspec.json.encode(payload)) > intake.MAX_EVIDENCE_BYTES:
            raise TooLarge(f"{event.name}: {intake.MAX_EVIDENCE_BYTES >> 10} KiB at most")
    if not all(map(_IDENTIFIER.fullmatch, identifiers)):
        raise Invalid(f"{event.name}: an id is 1 to 200 printable ASCII characters")
    return Report(cluster, payload, event.time_ns)


def take_reports(ledger: Ledger, reports: Sequence[Report]) -> list[RepairOutcome]:
    """Store the reports, and return the news for the heartbeats among them."""
    heartbeats = [(c, p, sent) for c, p, sent in reports if isinstance(p, Heartbeat)]
    # Heartbeats go first: they tell which boot the requests must be from.
    for cluster, heartbeat, sent_ns in heartbeats:
        if heartbeat.cluster_member:
            _take_heartbeat(ledger, cluster, heartbeat, sent_ns)
    for cluster, payload, sent_ns in reports:
        if isinstance(payload, Alert):
            _take_alert(ledger, cluster, payload)
        elif isinstance(payload, RepairRequest):
            _take_request(ledger, cluster, payload, sent_ns)
    return [news for cluster, beat, _ in heartbeats for news in _news(ledger, cluster, beat)]


def _news(ledger: Ledger, cluster: str, heartbeat: Heartbeat) -> Iterable[RepairOutcome]:
    return ledger.outcomes(cluster, heartbeat.requests) if heartbeat.requests else ()


def _take_heartbeat(ledger: Ledger, cluster: str, beat: Heartbeat, sent_ns: int) -> None:
    before = ledger.node(cluster, beat.node)
    past_boots = before.past_boots if before else []
    if beat.boot_id in past_boots:  # A collector in between has delivered it late.
        return
    if before and before.boot_id != beat.boot_id:
        past_boots = [*past_boots, before.boot_id][-PAST_BOOTS_KEPT:]
    record = NodeRecord(
        cluster=cluster,
        node=beat.node,
        boot_id=beat.boot_id,
        past_boots=past_boots,
        hardware_id=beat.hardware_id,
        health=beat.health,
        alerts=beat.alerts,
        blind_spots=beat.blind_spots,
        agent_version=beat.version,
        seen_at=ledger.now,
        sent_ns=sent_ns,
    )
    ledger.save_node(record)


def _take_alert(ledger: Ledger, cluster: str, alert: Alert) -> None:
    before = ledger.alert(cluster, alert.node, alert.id)
    if before and (before == alert or before.state == "resolved"):
        return
    ledger.save_alert(cluster, alert)
    if before is None or alert.state == "resolved":
        event = "alert.resolved" if alert.state == "resolved" else "alert.opened"
        actor = f"agent:{alert.node}"
        ledger.audit(event, cluster, actor, alert.description, node=alert.node, detail=alert)


def _take_request(ledger: Ledger, cluster: str, request: RepairRequest, sent_ns: int) -> None:
    fault = _fault(cluster, request, ledger.now)
    record = ledger.node(cluster, request.node)
    stale = (
        record is not None
        and request.boot_id not in (None, record.boot_id)
        # Else the request may be the first word from a boot that no heartbeat has told of yet.
        and (request.boot_id in record.past_boots or sent_ns <= record.sent_ns)
    )
    if not stale:
        intake.submit(ledger, cluster, request.node, fault)
    elif not ledger.known_request(fault.key)[0]:
        ledger.remember_request(cluster, request.node, fault, None)
        note = f"{fault.check} asked for {fault.action} in an earlier boot"
        ledger.audit(
            "request.ignored", cluster, fault.requested_by, note, node=request.node, detail=fault
        )


def _fault(cluster: str, request: RepairRequest, now: float) -> Fault:
    about = {"xid": request.xid, "pci": request.pci, "device": request.device, "job": request.job}
    return Fault(
        key=f"agent {cluster} {request.node} {request.request_id}",
        origin=Origin.AGENT,
        requested_by=f"agent:{request.node}",
        check=request.alert,
        xid=request.xid,
        action=request.action,
        evidence={
            **request.evidence,
            **{key: value for key, value in about.items() if value},
            "check": request.alert,
            "summary": request.summary,
            "description": request.description,
        },
        received_at=now,
        alert_id=request.alert_id,
        boot_id=request.boot_id,
        hardware_id=request.hardware_id,
        needs_load=request.needs_load,
        job=request.job,
    )
