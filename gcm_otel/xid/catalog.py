"""The codes, and what each says without its message."""

from collections.abc import Iterator
from enum import StrEnum
from functools import cache
from pathlib import Path

import msgspec

KINDS = ("xid", "sxid")


class Impact(StrEnum):
    """What a fault means for the node."""

    RESET = "reset"
    """The GPU, or the whole node, must be reset."""
    APPLICATION = "application"
    """The program caused it, or only the program must restart."""
    HARMLESS = "harmless"
    INVESTIGATE = "investigate"
    """It is about the node, and no repair is advised."""
    UNKNOWN = "unknown"
    """NVIDIA's catalog does not list it."""


class Diagnosis(msgspec.Struct, frozen=True, kw_only=True):
    kind: str
    code: int
    mnemonic: str | None = None
    description: str
    advice: str | None = None
    """NVIDIA's immediate action, such as `RESET_GPU`."""
    follow_up: str | None = None
    """NVIDIA's action for finding the cause."""
    impact: Impact

    def refined(self, impact: Impact, finding: str, advice: str | None = None) -> "Diagnosis":
        """This diagnosis with what a message adds to it."""
        return msgspec.structs.replace(
            self,
            impact=impact,
            description=f"{self.description} {finding}",
            advice=advice or self.advice,
        )


def lookup(kind: str, code: int) -> Diagnosis | None:
    """The entry of a code of kind `xid` or `sxid`."""
    return _table(kind).get(code) if kind in KINDS else None


def mnemonic(kind: str, code: int) -> str | None:
    entry = lookup(kind, code)
    return entry.mnemonic if entry else None


def entries(kind: str) -> list[Diagnosis]:
    """Every entry of a kind, in order of code."""
    return list(_table(kind).values())


def rows(name: str, columns: int) -> Iterator[list[str]]:
    """The rows of a data file. Only the last column may hold spaces."""
    for line in Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            yield line.split(maxsplit=columns - 1)


@cache
def _table(kind: str) -> dict[int, Diagnosis]:
    return {
        int(code): Diagnosis(
            kind=kind,
            code=int(code),
            mnemonic=name,
            description=description,
            advice=None if advice == "-" else advice,
            follow_up=None if follow_up == "-" else follow_up,
            impact=Impact(impact),
        )
        for code, impact, advice, follow_up, name, description in rows(f"{kind}s.txt", 6)
    }
