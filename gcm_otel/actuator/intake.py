"""The evidence gate: what a request must bring, and which repair it goes to."""

import secrets
from typing import NamedTuple

import msgspec

from gcm_otel.actuator.errors import Forbidden, Invalid, TooLarge
from gcm_otel.actuator.model import Fault, Origin, Repair
from gcm_otel.actuator.store import Ledger
from gcm_otel.events import Action

MAX_EVIDENCE_BYTES = 64 << 10
MAX_LIKE_FAULTS = 8
"""Faults with the same check, Xid and action that a repair keeps the evidence of."""


class Receipt(NamedTuple):
    repair: Repair | None
    is_new: bool


def check_evidence(fault: Fault) -> None:
    if fault.action is Action.REMOVE and fault.origin is not Origin.OPERATOR:
        raise Forbidden("only an operator may ask to remove a node")
    summary = fault.evidence.get("summary")
    if not (fault.check.strip() and isinstance(summary, str) and summary.strip()):
        raise Invalid("no repair without evidence: name the failed `check` and give a `summary`")
    if len(msgspec.json.encode(fault)) > MAX_EVIDENCE_BYTES:
        raise TooLarge(f"evidence may be {MAX_EVIDENCE_BYTES >> 10} KiB at most")


def submit(ledger: Ledger, cluster: str, node: str, fault: Fault) -> Receipt:
    """Open a repair for the fault, or add it to the node's open one. A known key does nothing."""
    known, repair_id = ledger.known_request(fault.key)
    if known:
        return Receipt(ledger.repair(repair_id) if repair_id else None, False)
    repair = ledger.open_repair(cluster, node)
    is_new = repair is None
    note = f"{fault.check} asks for {fault.action}: {fault.evidence['summary'][:200]}"
    if repair is None:
        repair = Repair(
            id=f"r-{secrets.token_hex(6)}",
            cluster=cluster,
            node=node,
            action=fault.action,
            faults=[fault],
            created_at=ledger.now,
            updated_at=ledger.now,
        )
        ledger.record(repair, "recommended", fault.requested_by, note)
    elif sum(_alike(fault, other) for other in repair.faults) < MAX_LIKE_FAULTS:
        repair.faults.append(fault)
        repair.action = repair.lead.action
        ledger.record(repair, "merged", fault.requested_by, note)
    ledger.remember_request(cluster, node, fault, repair.id)
    return Receipt(repair, is_new)


def _alike(one: Fault, other: Fault) -> bool:
    return (one.check, one.xid, one.action) == (other.check, other.xid, other.action)
