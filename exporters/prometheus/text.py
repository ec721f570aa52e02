"""Prometheus's text format."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(frozen=True, slots=True)
class Sample:
    """All of a sample's text but its value."""

    family: str
    header: str
    prefix: str


def sample(name: str, kind: str, about: str, labels: Mapping[str, str]) -> Sample:
    pairs = ",".join(
        '{}="{}"'.format(key, _escape(value).replace('"', r"\""))
        for key, value in sorted(labels.items())
        if value  # To Prometheus, an empty label is no label.
    )
    header = f"# HELP {name} {_escape(about or name)}\n# TYPE {name} {kind}\n"
    return Sample(name, header, f"{name}{{{pairs}}}")


def exposition(points: Iterable[tuple[Sample, float]]) -> bytes:
    # A family's samples must stand together, and none twice, though two sources report it.
    families: dict[str, tuple[str, dict[str, str]]] = {}
    for shown, value in points:
        if shown.family not in families:
            families[shown.family] = (shown.header, {})
        families[shown.family][1].setdefault(shown.prefix, _number(value))
    lines = []
    for header, samples in families.values():
        lines.append(header)
        lines += [f"{prefix} {number}\n" for prefix, number in samples.items()]
    return "".join(lines).encode()


def _escape(text: str) -> str:
    valid = text.encode(errors="backslashreplace").decode()
    return valid.replace("\\", r"\\").replace("\n", r"\n")


def _number(value: float) -> str:
    if isinstance(value, int):
        return str(int(value))
    if math.isfinite(value):
        return repr(float(value))
    return "NaN" if math.isnan(value) else "+Inf" if value > 0 else "-Inf"
