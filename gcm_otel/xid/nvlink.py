"""Decodes the registers that NVLink Xids print."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import msgspec

from gcm_otel.xid.catalog import Diagnosis, Impact, rows

_REGISTERS = re.compile(r"\((0x[0-9a-f]{1,8}(?:,? +0x[0-9a-f]{1,8})+) *\)", re.IGNORECASE)
_LINK = re.compile(r"\blink +(\d{1,3})\b", re.IGNORECASE)
_FATAL = re.compile(r"(?<!non-)\bfatal\b", re.IGNORECASE)

# Xid 74's bits, by the index of their register.
_Bits = Mapping[int, tuple[int, ...]]
_BENIGN = {0: (0, 23, 30), 4: (20, 23, 26, 29)}
_SECONDARY = {0: (1, 20), 3: (16, 17)}
_CAUSES: dict[str, _Bits] = {
    "an ECC or parity error": {0: (4, 5), 2: (0, 1, 2, 6), 4: (18, 19, 21, 22, 24, 25, 27, 28)},
    "a poor signal or connection": {0: (8, 9, 12, 16, 17, 21, 22, 24, 28)},
}

_GRAVITY = (Impact.HARMLESS, Impact.INVESTIGATE, Impact.RESET)
_FINDINGS = {
    "RESET_GPU": "is fatal: the GPU must be reset",
    "XID_154_EVAL": "is not fatal by itself: an Xid 154 follows if recovery is needed",
    "IGNORE": "needs no reset",
}


def before_blackwell(entry: Diagnosis, detail: str) -> Diagnosis:
    """Xid 74: fatal if the driver says so, unless its registers hold only lesser bits."""
    raised = {
        (index, bit)
        for index, register in enumerate(_registers(detail))
        for bit in range(32)
        if register >> bit & 1
    }
    error = f"The error{_on_link(detail)}"
    if raised and raised <= _bits(_BENIGN):
        return entry.refined(Impact.HARMLESS, f"{error} needs no action.", "IGNORE")
    if raised and raised <= _bits(_BENIGN) | _bits(_SECONDARY):
        return entry.refined(Impact.INVESTIGATE, f"{error} usually follows a fault elsewhere.")
    causes = " and ".join(cause for cause, bits in _CAUSES.items() if raised & _bits(bits))
    hint = f" Its registers point to {causes}." if causes else ""
    if _FATAL.search(detail):
        return entry.refined(Impact.RESET, f"{error} is fatal.{hint}", "RESET_GPU")
    return entry.refined(Impact.INVESTIGATE, f"{error} is not reported as fatal.{hint}")


def fifth_generation(entry: Diagnosis, detail: str) -> Diagnosis:
    """Xids 144 to 150. Only the registers decide: the driver prints "Fatal" for harmless events."""
    registers = _registers(detail)
    if not registers:
        return entry.refined(Impact.INVESTIGATE, "Its message has no registers to decode.")
    intrinfo, status = registers[:2]
    matches = [r for r in _rules() if r.code == entry.code and r.matches(intrinfo, status)]
    worst = max(matches, key=lambda rule: _GRAVITY.index(rule.impact), default=None)
    unexplained = status
    for rule in matches:
        unexplained &= ~rule.status_bits if rule.status_bits else 0
    if worst is None or (unexplained and worst.impact is not Impact.RESET):
        words = f"intrinfo {intrinfo:#010x} with status {status:#010x}"
        return entry.refined(Impact.INVESTIGATE, f"NVIDIA's table does not list {words}.")
    event = f"{worst.unit}{_on_link(detail)} (subcode {worst.subcode}, status {status:#x})"
    decoded = entry.refined(worst.impact, f"{event} {_FINDINGS[worst.advice]}.", worst.advice)
    return msgspec.structs.replace(decoded, follow_up=worst.follow_up)


@dataclass(frozen=True, slots=True)
class _Rule:
    code: int
    endings: tuple[str, str]
    """The low bits of intrinfo in its two layouts. No value fits both for different units of one
    Xid, so the driver's version need not be known."""
    subcode: int
    status_bits: int
    status_values: frozenset[int]
    impact: Impact
    advice: str
    follow_up: str
    unit: str

    def matches(self, intrinfo: int, status: int) -> bool:
        if intrinfo >> 20 & 0x3F != self.subcode or not f"{intrinfo:032b}".endswith(self.endings):
            return False
        if self.status_bits:
            return bool(status & self.status_bits)
        return not self.status_values or status in self.status_values


@cache
def _rules() -> list[_Rule]:
    return [
        _Rule(
            int(code),
            (old, new),
            int(subcode),
            int(status[1:], 16) if status[0] == "&" else 0,
            frozenset(map(int, status[1:].split(",")) if status[0] == "=" else ()),
            Impact(impact),
            *names,
        )
        for code, old, new, subcode, status, impact, *names in rows("nvlink5.txt", 9)
    ]


def _registers(detail: str) -> list[int]:
    match = _REGISTERS.search(detail)
    return [int(word, 16) for word in match[1].replace(",", " ").split()] if match else []


def _on_link(detail: str) -> str:
    link = _LINK.search(detail)
    return f" on link {int(link[1])}" if link else ""


def _bits(by_register: _Bits) -> set[tuple[int, int]]:
    return {(index, bit) for index, bits in by_register.items() for bit in bits}
