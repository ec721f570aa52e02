"""The values that NVML gives as fields, many in one call."""

import struct
from functools import cache

import pynvml

from gcm_otel.gpu.reading import GpuReading

from .calls import BLANK, LOST, UNSUPPORTED, Calls, Prepared
from .queries import NANO, store

Field = tuple[int, int]
"""An id, and a scope: the link, for a field that is about one."""

_ALL_LINKS, _KIB = 2**32 - 1, (1024, 1)
_LINK_COUNT, _LINK_STATE = (91, 0), 165
_MAX_LINKS = 64
_PLAIN = {
    (82, 0): ("memory_temperature", None),
    (74, 0): ("power_throttle_time", NANO),
    (75, 0): ("thermal_throttle_time", NANO),
    (269, 0): ("sw_thermal_throttle_time", NANO),
    (270, 0): ("hw_thermal_throttle_time", NANO),
    (271, 0): ("power_brake_throttle_time", NANO),
    (138, _ALL_LINKS): ("nvlink_sent", _KIB),
    (139, _ALL_LINKS): ("nvlink_received", _KIB),
    (230, 0): ("recovery_action", None),
}
_LINK_ERRORS = {
    "nvlink_replays": (161, [(52, 0)]),
    "nvlink_recoveries": (162, [(59, 0)]),
    "nvlink_crc_errors": (163, [(38, 0), (45, 0)]),
}
"""The field of each link, and the totals that serve on a GPU without it."""

_ENTRY = "24xIIQ"
"""An nvmlFieldValue_t's type, status and value."""
_ENTRY_SIZE = struct.calcsize(f"={_ENTRY}")
_WHOLE_WORD = (pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG, pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG)
_NARROW = {
    kind: struct.Struct(f"=32x{code}")
    for kind, code in {0: "d", 1: "I", 4: "q", 5: "i", 6: "H"}.items()
}


class FieldArray:
    """An array that is built once, and loses the fields that the GPU does not support."""

    def __init__(self, handle: object, fields: list[Field]) -> None:
        self._handle = handle
        self._build(fields)

    def _build(self, fields: list[Field]) -> None:
        self._fields = fields
        self._array = (pynvml.c_nvmlFieldValue_t * len(fields))()
        for entry, (number, scope) in zip(self._array, fields, strict=True):
            entry.fieldId, entry.scopeId = number, scope
        self.call = Prepared("nvmlDeviceGetFieldValues", len(fields), self._array)
        self._unpack = _entries(len(fields)).unpack
        self._last: tuple[tuple[int, ...], dict[Field, float]] | None = None

    def read(self, calls: Calls) -> dict[Field, float]:
        """Leave the result unchanged: it is given again for as long as the answer is the same."""
        if not self._fields or not calls.make(self.call, self._handle):
            return {}
        numbers = self._unpack(self._array)
        if self._last is not None and self._last[0] == numbers:
            return self._last[1]
        values: dict[Field, float] = {}
        dropped = set()
        entries = zip(self._fields, numbers[::3], numbers[1::3], numbers[2::3], strict=True)
        for position, (field, kind, status, value) in enumerate(entries):
            if status:  # The call succeeds even so, and the value reads 0.
                calls.lost |= status in LOST
                if status in UNSUPPORTED:
                    dropped.add(field)
                continue
            if kind not in _WHOLE_WORD:
                if kind not in _NARROW:
                    continue
                (value,) = _NARROW[kind].unpack_from(self._array, position * _ENTRY_SIZE)
            if value not in BLANK:
                values[field] = value
        self._last = None if calls.lost else (numbers, values)
        if dropped:
            self._build([field for field in self._fields if field not in dropped])
        return values


@cache
def _entries(count: int) -> struct.Struct:
    return struct.Struct("=" + _ENTRY * count)


class Fields:
    """One GPU's fields."""

    def __init__(self, handle: object) -> None:
        self._handle = handle
        self._links = 0
        self._counts: dict[str, dict[Field, float]] = {name: {} for name in _LINK_ERRORS}
        self.ask_afresh()

    def ask_afresh(self) -> None:
        totals = [field for _, fields in _LINK_ERRORS.values() for field in fields]
        self._whole = FieldArray(self._handle, [*_PLAIN, _LINK_COUNT, *totals])
        self._list_links()

    def read(self, calls: Calls, reading: GpuReading) -> None:
        whole = self._whole.read(calls)
        for field, (name, scale) in _PLAIN.items():
            if field in whole:
                store(reading, name, whole[field], scale)
        links = min(int(whole.get(_LINK_COUNT, 0)), _MAX_LINKS)
        if links > self._links:  # It never falls: a link that goes is down, not forgotten.
            self._links = links
            self._list_links()
        if (by_link := self._by_link.read(calls)) is not self._digested:
            self._digest(by_link)
        reading.nvlinks_up = self._up
        if len(self._up) < self._links:
            states = {link: self._is_up(calls, link) for link in range(self._links)}
            reading.nvlinks_up = {link: up for link, up in states.items() if up is not None}
        for name, (_, totals) in _LINK_ERRORS.items():
            if name in self._sums:
                setattr(reading, name, self._sums[name])
            elif not self._counts[name] and all(field in whole for field in totals):
                setattr(reading, name, sum(whole[field] for field in totals))

    def _list_links(self) -> None:
        numbers = [_LINK_STATE, *(number for number, _ in _LINK_ERRORS.values())]
        fields = [(number, link) for number in numbers for link in range(self._links)]
        self._by_link = FieldArray(self._handle, fields)
        self._digest({})

    def _digest(self, by_link: dict[Field, float]) -> None:
        self._digested = by_link
        # A link that sleeps to save power is up.
        self._up = {link: v != 0 for (number, link), v in by_link.items() if number == _LINK_STATE}
        self._sums: dict[str, float] = {}
        for name, (number, _) in _LINK_ERRORS.items():
            if fresh := {field: value for field, value in by_link.items() if field[0] == number}:
                # A link that stops answering keeps its share, or the sum would seem to reset.
                self._counts[name].update(fresh)
                self._sums[name] = sum(self._counts[name].values())

    def _is_up(self, calls: Calls, link: int) -> bool | None:
        """By a call of its own, where the field does not say."""
        if link in self._up:
            return self._up[link]
        key = (_LINK_STATE, link)
        state = calls.call(pynvml.nvmlDeviceGetNvLinkState, self._handle, link, key=key)
        return None if state is None else bool(state)
