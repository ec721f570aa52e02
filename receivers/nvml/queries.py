"""The values that take one NVML call each."""

import sys
import threading
from collections.abc import Callable, Iterable
from ctypes import Structure, byref, c_char, c_uint, c_ulonglong, sizeof
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import pynvml as nv

from gcm_otel.gpu.reading import FabricState, GpuReading, fabric_state

from .calls import BLANK, Calls, Prepared

Scale = tuple[int, int] | None
PERCENT, MILLI, NANO, MEGA = (1, 100), (1, 1000), (1, 10**9), (10**6, 1)


class Query(NamedTuple):
    fields: str
    """Of a `GpuReading`. It is made only while the first is unknown, so a later query of the same
    field is a fallback."""
    name: str
    """After `nvmlDeviceGet`."""
    inputs: tuple[int, ...] = ()
    outputs: tuple[Callable[[], Any], ...] = (c_uint,)
    members: str = ""
    """Where the values are, if the output is a struct."""
    scale: Scale = None


class FabricInfo(Structure):
    """Bindings as late as 13.580 give the UUID 80 bytes, and so read the state as 0."""

    _fields_ = (("uuid", c_char * 16), ("status", c_uint), ("clique", c_uint), ("state", c_uint))


_WIDE = (c_ulonglong,)
_MEMORY = "memory_used memory_free memory_total"
_MEMORY_V2 = partial(nv.c_nvmlMemory_v2_t, nv.nvmlMemory_v2)
_TEMPERATURE = partial(nv.c_nvmlTemperature_v1_t, nv.nvmlTemperature_v1, nv.NVML_TEMPERATURE_GPU)
_VIOLATION = (nv.c_nvmlViolationTime_t,), "violationTime", NANO
_REMAPPING = "remapped_corrected remapped_uncorrected remap_pending remap_failed"
CORRECTED, UNCORRECTED = 0, 1

MIG_MODE = Query("mig_enabled", "MigMode", outputs=(c_uint, c_uint))
QUERIES = (
    Query(
        "utilization memory_activity",
        "UtilizationRates",
        outputs=(nv.c_nvmlUtilization_t,),
        members="gpu memory",
        scale=PERCENT,
    ),
    Query("encoder_utilization", "EncoderUtilization", outputs=(c_uint, c_uint), scale=PERCENT),
    Query("decoder_utilization", "DecoderUtilization", outputs=(c_uint, c_uint), scale=PERCENT),
    # The first version counts the driver's own reservation as used.
    Query(_MEMORY, "MemoryInfo_v2", outputs=(_MEMORY_V2,), members="used free total"),
    Query(_MEMORY, "MemoryInfo", outputs=(nv.c_nvmlMemory_t,), members="used free total"),
    Query("power", "PowerUsage", scale=MILLI),
    Query("power_limit", "EnforcedPowerLimit", scale=MILLI),
    Query("energy", "TotalEnergyConsumption", outputs=_WIDE, scale=MILLI),
    Query("temperature", "TemperatureV", outputs=(_TEMPERATURE,), members="temperature"),
    Query("temperature", "Temperature", (nv.NVML_TEMPERATURE_GPU,)),
    Query("sm_clock", "ClockInfo", (nv.NVML_CLOCK_SM,), scale=MEGA),
    Query("memory_clock", "ClockInfo", (nv.NVML_CLOCK_MEM,), scale=MEGA),
    Query("sm_clock_limit", "MaxClockInfo", (nv.NVML_CLOCK_SM,), scale=MEGA),
    Query("memory_clock_limit", "MaxClockInfo", (nv.NVML_CLOCK_MEM,), scale=MEGA),
    Query("throttle_mask", "CurrentClocksEventReasons", outputs=_WIDE),
    Query("throttle_mask", "CurrentClocksThrottleReasons", outputs=_WIDE),
    Query("power_throttle_time", "ViolationStatus", (0,), *_VIOLATION),
    Query("thermal_throttle_time", "ViolationStatus", (1,), *_VIOLATION),
    Query("ecc_corrected", "TotalEccErrors", (CORRECTED, nv.NVML_VOLATILE_ECC), _WIDE),
    Query("ecc_uncorrected", "TotalEccErrors", (UNCORRECTED, nv.NVML_VOLATILE_ECC), _WIDE),
    Query("lifetime_corrected", "TotalEccErrors", (CORRECTED, nv.NVML_AGGREGATE_ECC), _WIDE),
    Query("lifetime_uncorrected", "TotalEccErrors", (UNCORRECTED, nv.NVML_AGGREGATE_ECC), _WIDE),
    Query(_REMAPPING, "RemappedRows", outputs=(c_uint,) * 4),
    Query("retired_pending", "RetiredPagesPendingStatus"),
    Query("pcie_replays", "PcieReplayCounter"),
    Query("pcie_width", "CurrPcieLinkWidth"),
    Query("pcie_width_limit", "MaxPcieLinkWidth"),
    Query("pcie_generation", "CurrPcieLinkGeneration"),
)
FABRIC = (
    Query("fabric", "GpuFabricInfoV", (), (nv.c_nvmlGpuFabricInfoV_t,), "state status healthMask"),
    Query("fabric", "GpuFabricInfo", (), (FabricInfo,), "state status"),
)


class Asking(Prepared):
    """A query, with the buffers for its answer."""

    def __init__(self, query: Query) -> None:
        blanks = [make() for make in query.outputs]
        self._fresh = b"".join(map(bytes, blanks))
        self._memory = memoryview(bytearray(self._fresh))
        offsets = accumulate(map(sizeof, blanks), initial=0)
        outputs = [type(blank).from_buffer(self._memory, next(offsets)) for blank in blanks]
        super().__init__(f"nvmlDeviceGet{query.name}", *query.inputs, *map(byref, outputs))
        self.key = f"{query.name}{query.inputs}"
        self.cells = [cell(outputs[0], member) for member in query.members.split()] or outputs
        self.targets = list(zip(map(sys.intern, query.fields.split()), self.cells, strict=False))
        self.first, self.scale = self.targets[0][0], query.scale

    def answered(self, calls: Calls, handle: object) -> bool:
        # The last answer was another GPU's, and may have changed a struct's version.
        self._memory[:] = self._fresh
        return calls.make(self, handle)


class Askings(NamedTuple):
    mig_mode: list[Asking]
    values: list[Asking]
    fabric: list[Asking]


_threads = threading.local()


def prepared() -> Askings:
    """All GPUs share these, but each thread has its own: a call that was stuck may yet answer."""
    if not hasattr(_threads, "askings"):
        groups = ([MIG_MODE], QUERIES, FABRIC)
        _threads.askings = Askings(*([Asking(query) for query in group] for group in groups))
    askings: Askings = _threads.askings
    return askings


def cell(struct: Structure, member: str) -> Any:
    """The member as a number of its own, in the struct's memory."""
    layout = type(struct)
    kind = next(field[1] for field in layout._fields_ if field[0] == member)
    return kind.from_buffer(struct, getattr(layout, member).offset)


def ask(queries: Iterable[Asking], calls: Calls, handle: object, reading: GpuReading) -> bool:
    """Fill the reading. Returns whether the GPU answered any of them."""
    answered = False
    for query in queries:
        if getattr(reading, query.first) is None and query.answered(calls, handle):
            answered = True
            for field, number in query.targets:
                store(reading, field, number.value, query.scale)
    return answered


def fabric(queries: Iterable[Asking], calls: Calls, handle: object) -> FabricState | None:
    for query in queries:
        if query.answered(calls, handle):
            return fabric_state(*[number.value for number in query.cells])
    return None


def store(reading: GpuReading, field: str, value: float, scale: Scale) -> None:
    if value not in BLANK:
        setattr(reading, field, value if scale is None else value * scale[0] / scale[1])
