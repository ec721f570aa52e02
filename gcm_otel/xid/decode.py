"""Reads the driver's message for the codes whose meaning depends on it."""

import re
from collections.abc import Callable

from gcm_otel.xid import nvlink
from gcm_otel.xid.catalog import Diagnosis, Impact, lookup

_CAUSE = re.compile(r"caused by previous Xid (\d{1,5})")
_NEW_ACTION = re.compile(r"\bto 0x([0-9a-fA-F]{1,8})\b")
_RECOVERY_ACTIONS = {
    0: (Impact.HARMLESS, "It no longer asks for any.", "IGNORE"),
    1: (Impact.RESET, "The GPU must be reset.", "RESET_GPU"),
    2: (Impact.RESET, "The node must be rebooted.", "RESTART_BM"),
    3: (Impact.INVESTIGATE, "Traffic between GPUs must be stopped.", "DRAIN_P2P"),
    4: (Impact.RESET, "The GPU must be drained and then reset.", "DRAIN_AND_RESET"),
    5: (Impact.INVESTIGATE, "The IMEX domain must be recovered.", "RECOVER_IMEX_DOMAIN"),
}
_SWITCH_SEVERITY = re.compile(
    r"(?:^|, )(?:(?P<fatal>Fatal|Severity 1)|Non-fatal|Correctable|Severity 0)\b"
)


def diagnose(kind: str, code: int, detail: str | None = None) -> Diagnosis:
    """What a fault means, given the driver's text after its code, if there is any.

    A message that cannot be decoded is never taken for a fatal one.
    """
    entry = lookup(kind, code) or Diagnosis(
        kind=kind,
        code=code,
        description=f"{'SXid' if kind == 'sxid' else 'Xid'} {code} is not in the catalog.",
        impact=Impact.UNKNOWN,
    )
    decoder = _switch if kind == "sxid" else _DECODERS.get(code)
    return decoder(entry, detail) if decoder and detail else entry


def depends_on_message(entry: Diagnosis) -> bool:
    """Whether the code of this catalog entry can be either fatal or harmless."""
    return entry.impact is Impact.INVESTIGATE and (entry.kind == "sxid" or entry.code in _DECODERS)


def states_severity(detail: str | None) -> bool:
    """Whether a line of an SXid says if the error is fatal. Its `Data {...}` line does not."""
    return _SWITCH_SEVERITY.search(detail or "") is not None


def _teardown(entry: Diagnosis, detail: str) -> Diagnosis:
    cause = _CAUSE.search(detail)
    return entry.refined(entry.impact, f"Xid {cause[1]} caused it.", "IGNORE") if cause else entry


def _recovery_action(entry: Diagnosis, detail: str) -> Diagnosis:
    actions = _NEW_ACTION.findall(detail)
    verdict = _RECOVERY_ACTIONS.get(int(actions[-1], 16)) if actions else None
    return entry.refined(*verdict or (Impact.INVESTIGATE, "The new action is not a known one."))


def _switch(entry: Diagnosis, detail: str) -> Diagnosis:
    if entry.impact is Impact.RESET:
        return entry.refined(Impact.RESET, "This error is always fatal.")
    severity = _SWITCH_SEVERITY.search(detail)
    if severity is None:
        return entry
    if not severity["fatal"]:
        return entry.refined(Impact.HARMLESS, "The driver reports it as not fatal.")
    if entry.impact is Impact.HARMLESS:
        return entry.refined(Impact.INVESTIGATE, "The driver calls it fatal; the catalog does not.")
    return entry.refined(Impact.RESET, "The driver reports it as fatal.")


_DECODERS: dict[int, Callable[[Diagnosis, str], Diagnosis]] = {
    45: _teardown,
    74: nvlink.before_blackwell,
    **dict.fromkeys(range(144, 151), nvlink.fifth_generation),
    154: _recovery_action,
}
