"""The names that Prometheus's OTLP receiver gives, so that one dashboard fits both routes."""

import re
from collections.abc import Mapping

from gcm_otel.signals import Kind, Label, Metric

_UNITS = {
    "1": "",
    "%": "percent",
    "ns": "nanoseconds",
    "us": "microseconds",
    "ms": "milliseconds",
    "s": "seconds",
    "min": "minutes",
    "h": "hours",
    "d": "days",
    "By": "bytes",
    "KBy": "kilobytes",
    "MBy": "megabytes",
    "GBy": "gigabytes",
    "TBy": "terabytes",
    "KiBy": "kibibytes",
    "MiBy": "mebibytes",
    "GiBy": "gibibytes",
    "TiBy": "tibibytes",
    "A": "amperes",
    "Cel": "celsius",
    "g": "grams",
    "Hz": "hertz",
    "J": "joules",
    "m": "meters",
    "V": "volts",
    "W": "watts",
}
_PERIODS = {
    "s": "second",
    "m": "minute",
    "h": "hour",
    "d": "day",
    "w": "week",
    "mo": "month",
    "y": "year",
}
_WORD = re.compile(r"[a-zA-Z0-9:]+")
_IDENTIFYING = ("service.namespace", "service.name", "service.instance.id")


def metric_name(metric: Metric) -> str:
    words = _WORD.findall(metric.name)
    amount, _, period = metric.unit.partition("/")
    if (unit := _spell(amount, _UNITS)) and unit not in words:
        words.append(unit)
    if per := _spell(period, _PERIODS):
        words.append(f"per_{per}")
    ratio = metric.kind is Kind.GAUGE and metric.unit == "1"  # Not for an UPDOWN, which is a sum.
    if last := "total" if metric.kind is Kind.COUNTER else "ratio" if ratio else "":
        words = [word for word in words if word != last] + [last]
    name = "_".join(words)
    return name if name and not name[0].isdigit() else f"_{name}"


def labels(attributes: Mapping[str, Label]) -> dict[str, str]:
    """Attributes whose names become the same share one label, their values joined by `;`."""
    result: dict[str, str] = {}
    for key, label in sorted(attributes.items()):
        name = _label_name(key)
        value = str(label).lower() if isinstance(label, bool) else str(label)
        result[name] = f"{result[name]};{value}" if name in result else value
    return result


def target_labels(resource: Mapping[str, str]) -> dict[str, str]:
    namespace, name, instance = (resource.get(key, "") for key in _IDENTIFYING)
    return {"job": f"{namespace}/{name}" if namespace else name, "instance": instance}


def info_labels(resource: Mapping[str, str]) -> dict[str, str]:
    """The rest of the resource, which only `target_info` carries."""
    return labels({key: value for key, value in resource.items() if key not in _IDENTIFYING})


def _spell(unit: str, known: Mapping[str, str]) -> str:
    unit = unit.strip()
    if "{" in unit or "}" in unit:  # An annotation, such as {error}.
        return ""
    return "_".join(_WORD.findall(known.get(unit, unit)))


def _label_name(key: str) -> str:
    name = re.sub(r"[^a-zA-Z0-9]", "_", key)
    if name[:1].isalpha():
        return name
    # Two leading underscores are Prometheus's own: `__name__` would fail the whole scrape.
    return f"key{name}" if name.startswith("_") else f"key_{name}"
