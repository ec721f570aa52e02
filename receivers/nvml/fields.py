"""The values that NVML gives as fields, many in one call."""

import ctypes
import struct

import pynvml

from gcm_otel.gpu.reading import GpuReading

from .calls import BLANK, LOST, UNSUPPORTED, Calls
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

# nvmlFieldValue_t, from its type on. pynvml's wrapper builds the array anew for each call, and
# its structs run Python code for each member that is read.
_ENTRY = struct.Struct("=24xIIQ")
_WHOLE_WORD = (pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG, pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG)
_NARROW = {
    kind: struct.Struct(f"=32x{code}")
    for kind, code in {0: "d", 1: "I", 4: "q", 5: "i", 6: "H"}.items()
}


class FieldArray:
    """An array that is built once, and loses the fields that the GPU does not support."""

    def __init__(self, fields: list[Field]) -> None:
        self._build(fields)

    def _build(self, fields: list[Field]) -> None:
        self.fields = fields
        self._array = (pynvml.c_nvmlFieldValue_t * len(fields))()
        for entry, (number, scope) in zip(self._array, fields, strict=True):
            entry.fieldId, entry.scopeId = number, scope

    def read(self, calls: Calls, handle: object) -> dict[Field, float]:
        values: dict[Field, float] = {}
        if not self.fields or not calls.call(
            nvmlDeviceGetFieldValues, handle, self._array, key=self
        ):
            return values
        data, dropped = bytes(self._array), set()
        for position, (kind, status, value) in enumerate(_ENTRY.iter_unpack(data)):
            if status:  # The call succeeds even so, and the value reads 0.
                calls.lost |= status in LOST
                if status in UNSUPPORTED:
                    dropped.add(self.fields[position])
                continue
            if kind not in _WHOLE_WORD:
                if kind not in _NARROW:
                    continue
                (value,) = _NARROW[kind].unpack_from(data, position * _ENTRY.size)
            if value not in BLANK:
                values[self.fields[position]] = value
        if dropped:
            self._build([field for field in self.fields if field not in dropped])
        return values


def nvmlDeviceGetFieldValues(handle: object, array: "ctypes.Array[ctypes.Structure]") -> bool:  # noqa: N802
    function = getattr(pynvml.nvmlLib, "nvmlDeviceGetFieldValues", None)
    if function is None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    if status := function(handle, len(array), array):
        raise pynvml.NVMLError(status)
    return True


class Fields:
    """One GPU's fields."""

    def __init__(self) -> None:
        self._links = 0
        self._counts: dict[str, dict[Field, float]] = {name: {} for name in _LINK_ERRORS}
        self.ask_afresh()

    def ask_afresh(self) -> None:
        totals = [field for _, fields in _LINK_ERRORS.values() for field in fields]
        self._whole = FieldArray([*_PLAIN, _LINK_COUNT, *totals])
        self._states = [(_LINK_STATE, link) for link in range(self._links)]
        self._errors = {
            name: [(number, link) for link in range(self._links)]
            for name, (number, _) in _LINK_ERRORS.items()
        }
        self._by_link = FieldArray(self._states + [f for fs in self._errors.values() for f in fs])

    def read(self, calls: Calls, handle: object, reading: GpuReading) -> None:
        whole = self._whole.read(calls, handle)
        for field, (name, scale) in _PLAIN.items():
            if field in whole:
                store(reading, name, whole[field], scale)
        links = min(int(whole.get(_LINK_COUNT, 0)), _MAX_LINKS)
        if links > self._links:  # It never falls: a link that goes is down, not forgotten.
            self._links, kept = links, self._whole
            self.ask_afresh()
            self._whole = kept
        by_link = self._by_link.read(calls, handle)
        for link, field in enumerate(self._states):
            state = by_link.get(field)
            if state is None:
                state = calls.call(pynvml.nvmlDeviceGetNvLinkState, handle, link, key=field)
            if state is not None:
                reading.nvlinks_up[link] = state != 0  # A link that sleeps to save power is up.
        for name, (_, totals) in _LINK_ERRORS.items():
            counts = self._counts[name]
            if fresh := {field: by_link[field] for field in self._errors[name] if field in by_link}:
                # A link that stops answering keeps its share, or the sum would seem to reset.
                counts.update(fresh)
                setattr(reading, name, sum(counts.values()))
            elif not counts and all(field in whole for field in totals):
                setattr(reading, name, sum(whole[field] for field in totals))
