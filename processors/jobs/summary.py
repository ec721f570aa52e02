"""What a job used and suffered, and the event that closes it."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

import msgspec

from gcm_otel import conventions as hw
from gcm_otel.gpu import metrics
from gcm_otel.signals import Payload

SAMPLED = (
    (metrics.UTILIZATION.name, "general"),
    (hw.HW_POWER.name,),
    (hw.HW_TEMPERATURE.name, "gpu"),
    (hw.HW_ENERGY.name,),
    (metrics.THROTTLE_TIME.name, "power"),
    (metrics.THROTTLE_TIME.name, "thermal"),
)
"""The series of a GPU that a summary is made of: each one's metric and labels."""


class JobSummary(Payload, kw_only=True):
    """One job's time on this node's GPUs, sent once when it has ended."""

    event_name: ClassVar[str] = "gcm.job.summary"

    started_ns: int
    ended_ns: int
    gpus: list[str]
    """The PCI addresses of its GPUs."""
    shared: bool = False
    """It had a MIG instance, or shared a GPU. The figures are those of whole GPUs regardless."""
    energy_joules: float | None = None
    """Summed over its GPUs. Like the other figures, it is absent if it was never read."""
    mean_utilization: float | None = None
    """From 0 to 1, over all readings of all its GPUs."""
    peak_power_watts: float | None = None
    """The highest reading of any one GPU."""
    peak_temperature_celsius: float | None = None
    throttled_seconds: float | None = None
    """Time held back by power or by heat, summed over both and over its GPUs."""
    faults: int = 0
    """Kernel faults that hit its GPUs or the whole node."""
    xids: list[int] = []
    """The codes of the Xids among them."""


class Growth(msgspec.Struct):
    """How much a counter has risen, through resets."""

    last: float | None = None
    total: float | None = None

    def add(self, value: float) -> None:
        if value >= 0:
            if self.last is not None:
                self.total = (self.total or 0) + (value - self.last if value >= self.last else 0)
            self.last = value


class Usage(msgspec.Struct):
    """One job's use of one GPU."""

    busy: float = 0.0
    readings: int = 0
    power: float = -1.0
    temperature: float = -1.0
    energy: Growth = msgspec.field(default_factory=Growth)
    power_throttle: Growth = msgspec.field(default_factory=Growth)
    thermal_throttle: Growth = msgspec.field(default_factory=Growth)

    def add(self, sample: Sequence[float]) -> None:
        """One scrape, in the order of `SAMPLED`. A missing value is NaN: it fails every test."""
        utilization, power, temperature, energy, power_throttle, thermal_throttle = sample
        if utilization >= 0:
            self.busy += utilization
            self.readings += 1
        if power > self.power:
            self.power = power
        if temperature > self.temperature:
            self.temperature = temperature
        self.energy.add(energy)
        self.power_throttle.add(power_throttle)
        self.thermal_throttle.add(thermal_throttle)

    def pause(self) -> None:
        """The job has let go of the GPU: what the counters gain from here is not its doing."""
        self.energy.last = self.power_throttle.last = self.thermal_throttle.last = None


def add_figures(summary: JobSummary, usages: list[Usage]) -> None:
    if readings := sum(usage.readings for usage in usages):
        summary.mean_utilization = round(sum(usage.busy for usage in usages) / readings, 4)
    summary.peak_power_watts = _peak(usage.power for usage in usages)
    summary.peak_temperature_celsius = _peak(usage.temperature for usage in usages)
    summary.energy_joules = _total(usage.energy for usage in usages)
    summary.throttled_seconds = _total(
        growth for usage in usages for growth in (usage.power_throttle, usage.thermal_throttle)
    )


def _peak(values: Iterable[float]) -> float | None:
    return max((float(value) for value in values if value >= 0), default=None)


def _total(counters: Iterable[Growth]) -> float | None:
    totals = [counter.total for counter in counters if counter.total is not None]
    return round(float(sum(totals)), 3) if totals else None
