"""Batches of points as OTLP metrics.

Building a message costs a hundred times more than filling in its values and times, so each
source's is kept, serialized, for as long as the source reports the same series.
"""

import struct
from collections.abc import Mapping
from itertools import compress
from numbers import Integral
from operator import lt

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1 import metrics_pb2

from gcm_otel.otlp.common import SCOPE, add_attributes, utf8
from gcm_otel.otlp.template import Blanks, Template, picker
from gcm_otel.signals import Batch, Kind, Label, Metric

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
        return layout.encode(batch)


class _Layout:
    """The message for one list of series."""

    def __init__(self, resource: Mapping[str, str], batch: Batch, before: "_Layout | None") -> None:
        self.series = batch.series.copy()
        self.time_ns: int = before.time_ns if before else batch.time_ns
        self._resource = resource
        # A device was counting before we looked. A start equal to the time is how OTLP says
        # "unknown"; any earlier one would turn the whole count into a burst.
        self._starts = [batch.time_ns] * len(self.series)
        self._last = batch.values.copy()
        if before is not None:
            earlier = before._sums()
            for identity, at in self._sums().items():
                if (was := earlier.get(identity)) is not None:
                    self._starts[at], self._last[at] = before._starts[was], before._last[was]
        self._counters = [at for at, s in enumerate(self.series) if s.metric.kind is Kind.COUNTER]
        self._of_counters = picker(self._counters)
        self._doubles: set[int] = set()
        """A series that has had a fraction stays a double, or one that alternates would have its
        message built at every turn."""
        self._template = self._build(batch.values)

    def encode(self, batch: Batch) -> bytes:
        now, values = batch.time_ns, batch.values
        fallen = map(lt, self._of_counters(values), self._of_counters(self._last))
        for at in compress(self._counters, fallen):  # It was reset since the last reading.
            self._starts[at] = min(self.time_ns + 1, now)
        self.time_ns, self._last = now, values.copy()
        numbers = [*values, *self._starts, now]
        try:
            return self._template.fill(numbers)
        except struct.error:
            self._template = self._build(values)
            return self._template.fill(numbers)

    def _sums(self) -> dict[_Identity, int]:
        """The position of each cumulative series, which lives on from one layout to the next."""
        return {
            (series.metric.name, frozenset(series.attributes.items())): at
            for at, series in enumerate(self.series)
            if series.metric.kind is not Kind.GAUGE
        }

    def _build(self, values: list[float]) -> Template:
        self._doubles |= {at for at, value in enumerate(values) if not _fits_int64(value)}
        request, blanks, count = ExportMetricsServiceRequest(), Blanks(), len(self.series)
        resource_metrics = request.resource_metrics.add()
        add_attributes(resource_metrics.resource.attributes, self._resource)
        scope = resource_metrics.scope_metrics.add(scope=SCOPE)
        bodies: dict[Metric, metrics_pb2.Gauge | metrics_pb2.Sum] = {}
        now = blanks.integer(2 * count)
        for at, series in enumerate(self.series):
            if series.metric not in bodies:
                bodies[series.metric] = _describe(scope.metrics.add(), series.metric)
            point = bodies[series.metric].data_points.add()
            add_attributes(point.attributes, series.attributes)
            point.time_unix_nano = now
            if series.metric.kind is not Kind.GAUGE:
                point.start_time_unix_nano = blanks.integer(count + at)
            if at in self._doubles:
                point.as_double = blanks.double(at)
            else:
                point.as_int = blanks.integer(at)
        return Template(request.SerializeToString(), blanks)


def _fits_int64(value: float) -> bool:
    return isinstance(value, int | Integral) and -(2**63) <= int(value) < 2**63


def _describe(message: metrics_pb2.Metric, metric: Metric) -> metrics_pb2.Gauge | metrics_pb2.Sum:
    message.name, message.unit = utf8(metric.name), utf8(metric.unit)
    message.description = utf8(metric.description)
    if metric.kind is Kind.GAUGE:
        return message.gauge
    message.sum.aggregation_temporality = metrics_pb2.AGGREGATION_TEMPORALITY_CUMULATIVE
    message.sum.is_monotonic = metric.kind is Kind.COUNTER
    return message.sum
