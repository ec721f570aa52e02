"""Our own parsers as functions of bytes. Each returns whether its input was understood.

A refusal that the parser promises is caught, so any exception is a finding. Nothing here needs
atheris.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gcm_otel.actuator.config import ActuatorConfig
from gcm_otel.checks.suite import Suite
from gcm_otel.config.agent import decode_agent_config
from gcm_otel.config.document import parse_document
from gcm_otel.errors import ConfigError
from gcm_otel.kernel.lines import LineSplitter, Tally
from gcm_otel.kernel.reader import LogReader, Sighting
from gcm_otel.schedulers.hostlist import MAX_NODES, expand, is_node_name
from gcm_otel.schedulers.slurm import textual

from . import seeds

_NOW_NS = 1_750_000_000 * 10**9
_TABLES = (
    (textual.SINFO, textual.nodes),
    (textual.SQUEUE, textual.queue),
    (textual.SACCT, textual.runs),
    (textual.OCCUPANTS, textual.occupants),
)


def kernel(data: bytes) -> bool:
    """Every sighting can be dated and stored, and points at the start of a line."""
    tally = Tally()
    splitter, reader = LineSplitter(tally), LogReader(tally)
    sightings: list[Sighting] = []
    for block in (data[: len(data) // 2], data[len(data) // 2 :]):
        sightings += reader.read(*splitter.feed(block))
    sightings += reader.read(*splitter.unfinished())
    for sighting in sightings:
        assert sighting.offset == 0 or data[sighting.offset - 1] in b"\n\0"
        sighting.time_ns(_NOW_NS)
        msgspec.json.encode([sighting.finding, sighting.message, sighting.host])
    return bool(sightings)


def slurm(data: bytes) -> bool:
    text = data.decode(errors="replace")
    found: list[object] = []
    for columns, parse in _TABLES:
        with contextlib.suppress(ValueError):
            found += parse(textual.rows(text, columns, "|"))
    with contextlib.suppress(ValueError):
        found += textual.boot_times(text)
        found.append(textual.one_node(text))
    return bool(found)


def hostlist(data: bytes) -> bool:
    """What comes out is safe for a command line, and reads back as itself."""
    try:
        names = expand(data.decode(errors="replace"))
    except ValueError:
        return False
    assert len(names) <= MAX_NODES
    sample = names[:100]
    assert all(map(is_node_name, sample))
    assert expand(",".join(sample)) == sample
    return bool(names)


def config(data: bytes) -> bool:
    """As an agent's config, an actuator's and a check suite. Nothing is started."""
    try:
        document = parse_document(data, Path("/nonexistent/fuzz.yaml"))
    except ConfigError:
        return False
    found: list[object] = []
    with contextlib.suppress(ConfigError):
        found.append(decode_agent_config(document, Path("/nonexistent")))
    for kind in (ActuatorConfig, Suite):
        with contextlib.suppress(ConfigError):
            found.append(document.decode(kind))
    return bool(found)


@dataclass(frozen=True, slots=True)
class Target:
    run: Callable[[bytes], bool]
    seeds: tuple[str, ...]


TARGETS = {
    "kernel": Target(kernel, seeds.KERNEL),
    "slurm": Target(slurm, seeds.SLURM),
    "hostlist": Target(hostlist, seeds.HOSTLIST),
    "config": Target(config, seeds.CONFIG),
}
