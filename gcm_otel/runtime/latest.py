"""Each source's latest points as its exporters got them, for the socket's `points` verb."""

import math
from collections import deque
from collections.abc import Collection

import msgspec

from gcm_otel.component import Context, Processor
from gcm_otel.config import Settings
from gcm_otel.health import NodeReport
from gcm_otel.runtime.isolation import GuardedProcessor
from gcm_otel.runtime.pipelines import Pipelines
from gcm_otel.signals import SECOND, Batch, Kind, Label


class Point(msgspec.Struct, omit_defaults=True):
    metric: str
    attributes: dict[str, Label]
    value: float
    rate: float | None = None
    """A counter's rise per second since the reading before."""


class Reading(msgspec.Struct):
    source: str
    time_ns: int
    interval: float
    points: list[Point]


class Snapshot(msgspec.Struct):
    report: NodeReport
    readings: list[Reading]


class _Tap(Processor[Settings]):
    """Keeps references and copies nothing: no batch changes after the last processor."""

    def setup(self) -> None:
        self.batches: dict[str, deque[Batch]] = {}

    def process(self, batch: Batch) -> None:
        if batch.series:
            self.batches.setdefault(batch.source, deque(maxlen=2)).append(batch)


class Latest:
    def __init__(self, pipelines: Pipelines) -> None:
        self._taps: list[_Tap] = []
        # Where pipelines share a source, the one that does most to it has the last word.
        for pipeline in sorted(pipelines.pipelines, key=lambda line: len(line.processors)):
            self._taps.append(_Tap(Settings(), Context(pipelines.node)))
            pipeline.processors.append(GuardedProcessor(self._taps[-1]))

    def readings(self, metrics: Collection[str]) -> list[Reading]:
        sources = {source: kept for tap in self._taps for source, kept in tap.batches.items()}
        return [_reading(kept[0], kept[-1], metrics) for kept in sources.values()]


def _reading(before: Batch, batch: Batch, metrics: Collection[str]) -> Reading:
    seconds = (batch.time_ns - before.time_ns) / SECOND
    earlier = dict(before.points()) if seconds > 0 else {}
    points = []
    for series, value in batch.points():
        if math.isfinite(value) and (not metrics or series.metric.name in metrics):
            rise = value - earlier.get(series, math.nan)
            rate = rise / seconds if series.metric.kind is Kind.COUNTER and rise >= 0 else None
            points.append(Point(series.metric.name, dict(series.attributes), float(value), rate))
    return Reading(batch.source, batch.time_ns, float(batch.interval), points)
