"""A running agent's CPU and memory, against opentelemetry-sdk and Meta's GCM.

The soak takes about five minutes. `BENCH_SCRAPES=3000` shortens it.
"""

import os
import random
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from benchmarks.agent_rig import KINDS, Node, Sink, cpu_used, memory, serving
from benchmarks.bench_encode import RESOURCE, sdk_metrics
from benchmarks.bench_scan import XIDS
from benchmarks.harness import Row
from gcm_otel.component import ScraperConfig
from gcm_otel.receivers.kmsg.receiver import FAULTS
from gcm_otel.signals import Batch, Kind, Metric, Series
from tests.support.backends import SERVERS
from tests.support.fake_nvml import FakeNvml
from tests.support.harness import process, wait_for

GCM = SERVERS / "gcm/bin"
PACE = 0.04
"""Seconds between timed scrapes, and between each baseline's cycles. The caches cool, as they do
between real scrapes, which can triple the time of a short piece of work."""
ROUNDS, PER_ROUND = 5, 50
SOAK_SCRAPES = int(os.environ.get("BENCH_SCRAPES", "100000"))
SOAK_XIDS = 1_000_000
SCRAPES_PER_JOB = 100


def _sent(sink: Sink, kind: str) -> list[Any]:
    """The metrics of the last scrape of this kind."""
    request = ExportMetricsServiceRequest.FromString(sink.latest.get(kind, b""))
    scrapes = (r for r in request.resource_metrics if KINDS[kind] in r.SerializeToString())
    return [metric for scrape in scrapes for metric in scrape.scope_metrics[0].metrics]


def _points(sink: Sink) -> Batch:
    """What the agent last sent of its GPUs and rails."""
    batch = Batch("sent")
    metrics: dict[str, Metric] = {}
    for sent in _sent(sink, "gpus") + _sent(sink, "rails"):
        summed = Kind.COUNTER if sent.sum.is_monotonic else Kind.UPDOWN
        kind = summed if sent.HasField("sum") else Kind.GAUGE
        metric = metrics.setdefault(sent.name, Metric(sent.name, kind, sent.unit, sent.description))
        for point in (*sent.gauge.data_points, *sent.sum.data_points):
            labels = {pair.key: pair.value.ListFields()[0][1] for pair in point.attributes}
            batch.record(Series(metric, labels), point.as_double or point.as_int)
    assert len(batch.series) >= 640, f"only {len(batch.series)} points"
    assert len({s.attributes.get("gcm.job.id") for s in batch.series} - {None}) >= 8, "untagged"
    return batch


class _Gcm:
    """Meta's GCM over eight fake GPUs, sending to a sink of its own."""

    def __init__(self, folder: Path, sink: Sink) -> None:
        (tools := folder / "bin").mkdir(parents=True)
        (tools / "free").write_text("#!/bin/sh\nprintf 'total used\\nMem: 2 1\\n'\n")
        (tools / "free").chmod(0o755)
        self._folder, self._sink = folder, sink
        # Its GPUs are idle, since it would call sudo to learn the job of each process.
        self._env = {**FakeNvml(folder).env, "PATH": str(tools)}
        self._options = ["--cluster", "bench", "--log-folder", str(folder), "--sink", "otel"]
        self._options += ["-o", f"otel_endpoint={sink.url}", "-o", "otel_timeout=5"]
        self._options += ["--push-interval", "1", "--collect-interval", "1", "--interval", "1"]

    def export_cycle(self) -> float:
        """CPU seconds."""
        script = Path(__file__).with_name("gcm_cycle.py")
        command = [GCM / "python", script, str(PER_ROUND), str(PACE), *self._options]
        self._sink.requests.clear()
        cycle = float(subprocess.check_output(command, env=self._env))
        sent = min(self._sink.requests[path] for path in ("/v1/logs", "/v1/metrics"))
        assert sent > PER_ROUND, "GCM sent too little"
        return cycle

    def monitor_size(self) -> float:
        self._sink.requests.clear()
        command = [GCM / "gcm", "nvml_monitor", *self._options]
        with process(command, self._folder / "gcm.log", self._env) as monitor:
            wait_for(lambda: self._sink.requests["/v1/logs"])
            return memory(monitor.pid)


def _paced(work: Callable[[], object]) -> float:
    """CPU seconds of one call in this thread."""
    started = time.thread_time()
    for _ in range(PER_ROUND):
        time.sleep(PACE)
        work()
    return (time.thread_time() - started) / PER_ROUND


def _per_scrape(node: Node, sink: Sink, count: int, interval: float) -> list[float]:
    """CPU seconds in the agent and in its child, from between two scrapes to between two others."""
    chance = random.Random(0)

    def await_scrape() -> Counter[str]:
        seen = sink.requests["gpus"]
        wait_for(lambda: sink.requests["gpus"] > seen, every=interval / 8)
        node.work(chance)
        return sink.requests.copy()

    first, before = await_scrape(), [cpu_used(pid) for pid in node.pids]
    for _ in range(count):
        last = await_scrape()
    scrapes = min((last - first)[kind] for kind in ("gpus", "rails"))
    return [(cpu_used(pid) - was) / scrapes for pid, was in zip(node.pids, before, strict=True)]


def _at_rest(folder: Path, sink: Sink) -> Row:
    node, interval = Node(folder / "default"), ScraperConfig().interval
    node.log.unlink()
    os.mkfifo(node.log)  # Like the kernel's device, and unlike a file, it needs no polling.
    with node.log.open("r+b", 0), node.agent(sink, str(interval), str(interval), warm_up=1):
        cost = sum(_per_scrape(node, sink, 3, interval))
    work = f"All that the agent does in one default interval of {interval}"
    return Row(work, f"{cost * 1e3:.1f} ms", "one core", f"{cost / interval:.2%}", "", True)


def _costs(folder: Path, sink: Sink, gcm: _Gcm | None) -> Iterator[Row]:
    node, rounds = Node(folder / "steady"), []
    with node.agent(sink, f"{PACE}s", f"{PACE}s"):
        batch = _points(sink)
        encode = sdk_metrics(RESOURCE, batch)
        for _ in range(ROUNDS):  # In turns, so that a busy moment hits all three.
            agent, child = _per_scrape(node, sink, PER_ROUND, PACE)
            rounds.append((agent + child, child, _paced(encode), gcm.export_cycle() if gcm else 0))
        sizes = [memory(pid) for pid in node.pids]
    (cost, child, sdk, cycle), size = map(median, zip(*rounds, strict=True)), sum(sizes)
    work = f"A whole scrape, 8 GPUs and 8 rails ({len(batch.series)} points)"
    took = f"{cost * 1e3:.1f} ms (child {child * 1e3:.1f})"
    baseline = f"opentelemetry-sdk, encoding only: {sdk * 1e3:.0f} ms"
    yield Row(work, took, baseline, f"1/{sdk / cost:.1f}", "at most 1/10", 10 * cost <= sdk)

    weight = "The agent's memory (PSS)", f"{size:.1f} MiB (child {sizes[1]:.1f})"
    if gcm is None:
        yield Row(work, took, "Meta's GCM: not installed", "", "at most 1x", False)
        yield Row(*weight, "Meta's GCM: not installed", "", "at most 1.25x", False)
        return
    baseline = f"an export cycle of Meta's GCM {cycle * 1e3:.1f} ms"
    yield Row(work, took, baseline, f"{cost / cycle:.2f}x", "at most 1x", cost <= cycle)
    theirs = gcm.monitor_size()
    baseline, ratio = f"the monitor of Meta's GCM {theirs:.1f} MiB", size / theirs
    yield Row(*weight, baseline, f"{ratio:.2f}x", "at most 1.25x", ratio <= 1.25)


def _storm(node: Node, count: int, chance: random.Random) -> None:
    with node.log.open("a") as log:
        for _ in range(count):
            gpu = chance.randrange(8)
            message = chance.choice(XIDS).format(n=node.jobs[gpu])
            log.write(f"NVRM: Xid (PCI:{node.nvml.pci(gpu)}): {message}\n")


def _faults_read(sink: Sink) -> float:
    metrics = _sent(sink, "own")
    return sum(p.as_int for m in metrics if m.name == FAULTS.name for p in m.sum.data_points)


def _soak(folder: Path, sink: Sink) -> Row:
    """The GPUs are read without pause. Anonymous memory, unlike PSS, ignores other processes."""
    node, chance = Node(folder / "soak"), random.Random(0)
    steps, sizes = SOAK_SCRAPES // SCRAPES_PER_JOB, []
    with node.agent(sink, "1ms", "100ms"):
        for step in range(1, steps + 1):
            node.start_job(step % 8)
            _storm(node, -(-SOAK_XIDS // steps), chance)
            wait_for(lambda step=step: sink.requests["gpus"] >= step * SCRAPES_PER_JOB, 120)
            sizes.append(sum(memory(pid, "Anonymous") for pid in node.pids))
        wait_for(lambda: _faults_read(sink) >= SOAK_XIDS, 120)
        sizes.append(sum(memory(pid, "Anonymous") for pid in node.pids))
    # The allocator's slack comes and goes by 2 MiB, and builds up while the first quarter runs.
    quarters = [median(sizes[steps * n // 4 : steps * (n + 1) // 4]) for n in range(4)]
    return Row(
        f"Memory over {SOAK_SCRAPES:,} scrapes, {steps:,} jobs and {SOAK_XIDS:,} Xids",
        f"by quarter {', '.join(f'{size:.1f}' for size in quarters)} MiB; peak {max(sizes):.1f}",
        "the second quarter",
        f"{quarters[3] / quarters[1]:.2f}x",
        "flat",
        quarters[3] <= 1.03 * quarters[1],
    )


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, serving() as sink, serving() as theirs:
        gcm = _Gcm(Path(folder, "gcm"), theirs) if GCM.exists() else None
        yield from _costs(Path(folder), sink, gcm)
        yield _at_rest(Path(folder), sink)
        yield _soak(Path(folder), sink)
