"""The values that take one NVML call each."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Any

import pynvml as nv

from gcm_otel.gpu.reading import GpuReading

from .calls import BLANK, Calls

PERCENT, MILLI, NANO, MEGA = (1, 100), (1, 1000), (1, 10**9), (10**6, 1)


@dataclass(frozen=True, slots=True, eq=False)
class Query:
    """It is made only while its first field is unknown, so a later one is a fallback."""

    fields: tuple[str, ...]
    function: Callable[..., Any]
    arguments: tuple[int, ...]
    pick: Callable[[Any], Any] | None
    """Takes the value, or one for each field, out of the result."""
    scale: tuple[int, int] | None


def _query(
    fields: str,
    name: str,
    *arguments: int,
    pick: Callable[[Any], Any] | None = None,
    scale: tuple[int, int] | None = None,
) -> Query:
    function = getattr(nv, f"nvmlDeviceGet{name}")
    return Query(tuple(fields.split()), function, arguments, pick, scale)


_first = itemgetter(0)
_MEMORY = "memory_used memory_free memory_total"
_memory = attrgetter("used", "free", "total")
_violation = attrgetter("violationTime")
_CORRECTED, _UNCORRECTED = 0, 1

MIG_MODE = (_query("mig_enabled", "MigMode", pick=_first),)
QUERIES = (
    _query(
        "utilization memory_activity",
        "UtilizationRates",
        pick=attrgetter("gpu", "memory"),
        scale=PERCENT,
    ),
    _query("encoder_utilization", "EncoderUtilization", pick=_first, scale=PERCENT),
    _query("decoder_utilization", "DecoderUtilization", pick=_first, scale=PERCENT),
    # The first version counts the driver's own reservation as used.
    _query(_MEMORY, "MemoryInfo", nv.nvmlMemory_v2, pick=_memory),
    _query(_MEMORY, "MemoryInfo", pick=_memory),
    _query("power", "PowerUsage", scale=MILLI),
    _query("power_limit", "EnforcedPowerLimit", scale=MILLI),
    _query("energy", "TotalEnergyConsumption", scale=MILLI),
    _query("temperature", "TemperatureV", nv.NVML_TEMPERATURE_GPU),
    _query("temperature", "Temperature", nv.NVML_TEMPERATURE_GPU),
    _query("sm_clock", "ClockInfo", nv.NVML_CLOCK_SM, scale=MEGA),
    _query("memory_clock", "ClockInfo", nv.NVML_CLOCK_MEM, scale=MEGA),
    _query("sm_clock_limit", "MaxClockInfo", nv.NVML_CLOCK_SM, scale=MEGA),
    _query("memory_clock_limit", "MaxClockInfo", nv.NVML_CLOCK_MEM, scale=MEGA),
    _query("throttle_mask", "CurrentClocksEventReasons"),
    _query("throttle_mask", "CurrentClocksThrottleReasons"),
    _query("power_throttle_time", "ViolationStatus", 0, pick=_violation, scale=NANO),
    _query("thermal_throttle_time", "ViolationStatus", 1, pick=_violation, scale=NANO),
    _query("ecc_corrected", "TotalEccErrors", _CORRECTED, nv.NVML_VOLATILE_ECC),
    _query("ecc_uncorrected", "TotalEccErrors", _UNCORRECTED, nv.NVML_VOLATILE_ECC),
    _query("lifetime_corrected", "TotalEccErrors", _CORRECTED, nv.NVML_AGGREGATE_ECC),
    _query("lifetime_uncorrected", "TotalEccErrors", _UNCORRECTED, nv.NVML_AGGREGATE_ECC),
    _query("remapped_corrected remapped_uncorrected remap_pending remap_failed", "RemappedRows"),
    _query("retired_corrected", "RetiredPages", _CORRECTED, pick=len),
    _query("retired_uncorrected", "RetiredPages", _UNCORRECTED, pick=len),
    _query("retired_pending", "RetiredPagesPendingStatus"),
    _query("pcie_replays", "PcieReplayCounter"),
    _query("pcie_width", "CurrPcieLinkWidth"),
    _query("pcie_width_limit", "MaxPcieLinkWidth"),
    _query("pcie_generation", "CurrPcieLinkGeneration"),
)


def ask(queries: tuple[Query, ...], calls: Calls, handle: object, reading: GpuReading) -> bool:
    """Fill the reading. Returns whether the GPU answered any of them."""
    answered = False
    for query in queries:
        fields = query.fields
        if getattr(reading, fields[0]) is not None:
            continue
        result = calls.call(query.function, handle, *query.arguments, key=query)
        if result is None:
            continue
        answered = True
        if query.pick is not None:
            result = query.pick(result)
        if len(fields) == 1:
            store(reading, fields[0], result, query.scale)
        else:
            for field, value in zip(fields, result, strict=True):
                store(reading, field, value, query.scale)
    return answered


def store(reading: GpuReading, field: str, value: float, scale: tuple[int, int] | None) -> None:
    if value not in BLANK:
        setattr(reading, field, value if scale is None else value * scale[0] / scale[1])
