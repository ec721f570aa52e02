"""What `gcm-otel doctor` reports."""

from enum import StrEnum

import msgspec


class Result(StrEnum):
    OK = "ok"
    ABSENT = "absent"
    """An optional source that this node does not have."""
    UNCHECKED = "unchecked"
    GAP = "gap"


class Finding(msgspec.Struct, frozen=True):
    check: str
    result: Result
    detail: str = ""
    remedy: str = ""
