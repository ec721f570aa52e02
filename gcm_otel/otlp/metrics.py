"""Batches of points as OTLP metrics.

Building a message costs many times more than filling it, so each source's is kept for as long
as the source reports the same series.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1 import metrics_pb2

from gcm_otel.otlp.common import SCOPE, add_attributes, utf8
from gcm_otel.signals import Batch, Kind, Label, Metric, Series

_Identity = tuple[str, frozenset[tuple[str, Label]]]


class MetricsEncoder:
    """Give it each source's batches in order. The same batch twice gives the same bytes."""

    def __init__(self, resource: Mapping[str, str]) -> None:
        self._resource = resource
        self._layouts: dict[str, _Layout] = {}

    def encode(self, batch: Batch) -> bytes:
        """An `ExportMetricsServiceRequest`."""
        layout = self._layouts.get(batch.source)
        if layout is not None and batch.time_ns < layout.time_ns:
            layout = None  # The clock was set back, and a point cannot end before it starts.
        if layout is None or layout.series != batch.series:
            layout = self._layouts[batch.source] = _Layout(self._resource, batch, layout)
        layout.fill(batch)
        return layout.request.SerializeToString()


@dataclass(slots=True)
class _Sum:
    """A cumulative series, which lives on from one layout to the next."""

    index: int
    point: metrics_pb2.NumberDataPoint
    last: float


class _Layout:
    """The message for one list of series."""

    def __init__(self, resource: Mapping[str, str], batch: Batch, before: "_Layout | None") -> None:
        self.series = batch.series.copy()
        self.time_ns: int = before.time_ns if before else batch.time_ns
        self.request = ExportMetricsServiceRequest()
        self.sums: dict[_Identity, _Sum] = {}
        self._counters: list[_Sum] = []
        self._points: list[metrics_pb2.NumberDataPoint] = []

        resource_metrics = self.request.resource_metrics.add()
        add_attributes(resource_metrics.resource.attributes, resource)
        scope = resource_metrics.scope_metrics.add(scope=SCOPE)
        bodies: dict[Metric, metrics_pb2.Gauge | metrics_pb2.Sum] = {}
        for series, value in batch.points():
            if series.metric not in bodies:
                bodies[series.metric] = _describe(scope.metrics.add(), series.metric)
            point = bodies[series.metric].data_points.add()
            add_attributes(point.attributes, series.attributes)
            if series.metric.kind is not Kind.GAUGE:
                self._start(series, _Sum(len(self._points), point, value), batch.time_ns, before)
            self._points.append(point)

    def _start(self, series: Series, new: _Sum, now: int, before: "_Layout | None") -> None:
        identity = (series.metric.name, frozenset(series.attributes.items()))
        if old := before and before.sums.get(identity):
            new.point.start_time_unix_nano, new.last = old.point.start_time_unix_nano, old.last
        else:
            # A device was counting before we looked. A start equal to the time is how OTLP says
            # "unknown"; any earlier one would turn the whole count into a burst.
            new.point.start_time_unix_nano = now
        self.sums[identity] = new
        if series.metric.kind is Kind.COUNTER:
            self._counters.append(new)

    def fill(self, batch: Batch) -> None:
        now, values = batch.time_ns, batch.values
        for point, value in zip(self._points, values, strict=True):
            point.time_unix_nano = now
            if type(value) is float:
                point.as_double = value
            else:
                try:
                    point.as_int = +value  # type: ignore[assignment]  # Protobuf refuses a bool.
                except (TypeError, ValueError):  # A kind of float, or beyond 63 bits.
                    point.as_double = float(value)
        for counter in self._counters:
            value = values[counter.index]
            if value < counter.last:  # It was reset at some time since the last reading.
                counter.point.start_time_unix_nano = min(self.time_ns + 1, now)
            counter.last = value
        self.time_ns = now


def _describe(message: metrics_pb2.Metric, metric: Metric) -> metrics_pb2.Gauge | metrics_pb2.Sum:
    message.name, message.unit = utf8(metric.name), utf8(metric.unit)
    message.description = utf8(metric.description)
    if metric.kind is Kind.GAUGE:
        return message.gauge
    message.sum.aggregation_temporality = metrics_pb2.AGGREGATION_TEMPORALITY_CUMULATIVE
    message.sum.is_monotonic = metric.kind is Kind.COUNTER
    return message.sum
