"""Prometheus's text format, from the latest batch of each source."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from gcm_otel.signals import Batch, Kind, Series

from . import names

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MISSED_READINGS = 3
"""After this many intervals of silence a source's points are unknown, and so left out."""
UNSCHEDULED_LIFETIME = 300.0
"""For a batch that names no interval: as long as Prometheus itself looks back."""


@dataclass(frozen=True, slots=True)
class _Sample:
    """All of a sample's text but its value."""

    family: str
    header: str
    prefix: str


@dataclass(slots=True)
class _Reading:
    batch: Batch
    expires: float
    samples: list[_Sample] | None
    """Made at the first scrape, and kept while the source's series stay the same."""


class Page:
    """`now` is in seconds, on a clock that never steps."""

    def __init__(self, resource: Mapping[str, str]) -> None:
        self._target = names.target_labels(resource)
        self._info = self._sample(
            "target_info", "gauge", "Target metadata", names.info_labels(resource)
        )
        self._readings: dict[str, _Reading] = {}

    def update(self, batch: Batch, now: float) -> None:
        last = self._readings.get(batch.source)
        samples = last.samples if last and last.batch.series == batch.series else None
        lifetime = MISSED_READINGS * batch.interval or UNSCHEDULED_LIFETIME
        self._readings[batch.source] = _Reading(batch, now + lifetime, samples)

    def render(self, now: float) -> bytes:
        self._readings = {name: r for name, r in self._readings.items() if now < r.expires}
        # A family's samples must stand together, and none twice, though two sources report it.
        families = {self._info.family: (self._info.header, {self._info.prefix: "1"})}
        for _, reading in sorted(self._readings.items()):
            if reading.samples is None:
                reading.samples = [self._translate(series) for series in reading.batch.series]
            for sample, value in zip(reading.samples, reading.batch.values, strict=True):
                if sample.family not in families:
                    families[sample.family] = (sample.header, {})
                families[sample.family][1].setdefault(sample.prefix, _number(value))
        lines = []
        for header, samples in families.values():
            lines.append(header)
            lines += [f"{prefix} {value}\n" for prefix, value in samples.items()]
        return "".join(lines).encode()

    def _translate(self, series: Series) -> _Sample:
        metric = series.metric
        kind = "counter" if metric.kind is Kind.COUNTER else "gauge"
        labels = names.labels(series.attributes)
        return self._sample(names.metric_name(metric), kind, metric.description, labels)

    def _sample(self, name: str, kind: str, about: str, labels: Mapping[str, str]) -> _Sample:
        pairs = ",".join(
            '{}="{}"'.format(key, _escape(value).replace('"', r"\""))
            for key, value in sorted({**labels, **self._target}.items())
            if value  # To Prometheus, an empty label is no label.
        )
        header = f"# HELP {name} {_escape(about or name)}\n# TYPE {name} {kind}\n"
        return _Sample(name, header, f"{name}{{{pairs}}}")


def _escape(text: str) -> str:
    valid = text.encode(errors="backslashreplace").decode()
    return valid.replace("\\", r"\\").replace("\n", r"\n")


def _number(value: float) -> str:
    if isinstance(value, int):
        return str(int(value))
    if math.isfinite(value):
        return repr(float(value))
    return "NaN" if math.isnan(value) else "+Inf" if value > 0 else "-Inf"
