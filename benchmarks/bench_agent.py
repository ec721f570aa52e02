"""A running agent's CPU and memory, against opentelemetry-sdk and Meta's GCM.

`BENCH_SCRAPES=100000` gives the soak its full length, which takes about ten minutes.
"""

import os
import random
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from benchmarks.agent_rig import Node, Sink, cpu_used, memory, serving
from benchmarks.bench_encode import RESOURCE, sdk_metrics
from benchmarks.bench_scan import XIDS
from benchmarks.harness import Row, cpu_seconds
from gcm_otel.receivers.kmsg.receiver import FAULTS
from gcm_otel.signals import Batch, Kind, Metric, Series
from tests.support.backends import SERVERS
from tests.support.fake_nvml import FakeNvml
from tests.support.harness import process, wait_for

GCM = SERVERS / "gcm/bin"
TIMED_SCRAPES = 200
SOAK_SCRAPES = int(os.environ.get("BENCH_SCRAPES", "3000"))
SOAK_XIDS = 1_000_000
SCRAPES_PER_JOB = 100


def _points(sink: Sink) -> Batch:
    """What the agent last sent of its GPUs and rails."""
    batch = Batch("sent")
    request = ExportMetricsServiceRequest.FromString(sink.latest["gpus"] + sink.latest["rails"])
    metrics: dict[str, Metric] = {}
    for sent in (m for r in request.resource_metrics for m in r.scope_metrics[0].metrics):
        summed = Kind.COUNTER if sent.sum.is_monotonic else Kind.UPDOWN
        kind = summed if sent.HasField("sum") else Kind.GAUGE
        metric = metrics.setdefault(sent.name, Metric(sent.name, kind, sent.unit, sent.description))
        for point in (*sent.gauge.data_points, *sent.sum.data_points):
            labels = {pair.key: pair.value.ListFields()[0][1] for pair in point.attributes}
            batch.record(Series(metric, labels), point.as_double or point.as_int)
    assert len(batch.series) >= 640, f"only {len(batch.series)} points"
    assert len({s.attributes.get("gcm.job.id") for s in batch.series} - {None}) >= 8, "untagged"
    return batch


def _gcm(folder: Path, sink: Sink) -> tuple[float, float]:
    """CPU seconds of an export cycle, and the PSS of `gcm nvml_monitor`."""
    (tools := folder / "bin").mkdir(parents=True)
    (tools / "free").write_text("#!/bin/sh\nprintf 'total used\\nMem: 2 1\\n'\n")
    (tools / "free").chmod(0o755)
    # Its GPUs are idle, since it would call sudo to learn the job of each process.
    env = {**FakeNvml(folder).env, "PATH": str(tools)}
    options = ["--cluster", "bench", "--log-folder", str(folder), "--sink", "otel"]
    options += ["-o", f"otel_endpoint={sink.url}", "-o", "otel_timeout=5"]
    options += ["--push-interval", "1", "--collect-interval", "1", "--interval", "1"]
    script = Path(__file__).with_name("gcm_cycle.py")
    sink.requests.clear()
    cycle = float(subprocess.check_output([GCM / "python", script, *options], env=env))
    assert min(sink.requests["/v1/logs"], sink.requests["/v1/metrics"]) > 50, "GCM sent too little"
    sink.requests.clear()
    with process([GCM / "gcm", "nvml_monitor", *options], folder / "gcm.log", env) as monitor:
        wait_for(lambda: sink.requests["/v1/logs"])
        return cycle, memory(monitor.pid)


def _costs(folder: Path, sink: Sink) -> Iterator[Row]:
    node = Node(folder / "steady")
    with node.agent(sink, "40ms", "40ms"):
        first, before = sink.requests.copy(), [cpu_used(pid) for pid in node.pids]
        wait_for(lambda: sink.requests["gpus"] >= first["gpus"] + TIMED_SCRAPES, 120)
        scrapes = min((sink.requests - first)[kind] for kind in ("gpus", "rails"))
        agent, child = ((cpu_used(p) - t) / scrapes for p, t in zip(node.pids, before, strict=True))
        sizes = [memory(pid) for pid in node.pids]
    batch, cost, size = _points(sink), agent + child, sum(sizes)
    sdk = cpu_seconds(sdk_metrics(RESOURCE, batch), calls=3)
    work = f"A whole scrape, 8 GPUs and 8 rails ({len(batch.series)} points)"
    took = f"{cost * 1e3:.1f} ms (agent {agent * 1e3:.1f}, child {child * 1e3:.1f})"
    baseline = f"opentelemetry-sdk, encoding only: {sdk * 1e3:.0f} ms"
    yield Row(work, took, baseline, f"1/{sdk / cost:.1f}", "at most 1/10", 10 * cost <= sdk)

    weight = "The agent's memory (PSS)", f"{size:.1f} MiB (child {sizes[1]:.1f})"
    if not GCM.exists():
        yield Row(work, took, "Meta's GCM: not installed", "", "at most 1x", False)
        yield Row(*weight, "Meta's GCM: not installed", "", "at most 1.25x", False)
        return
    cycle, theirs = _gcm(folder / "gcm", sink)
    baseline = f"an export cycle of Meta's GCM {cycle * 1e3:.1f} ms"
    yield Row(work, took, baseline, f"{cost / cycle:.2f}x", "at most 1x", cost <= cycle)
    baseline, ratio = f"the monitor of Meta's GCM {theirs:.1f} MiB", size / theirs
    yield Row(*weight, baseline, f"{ratio:.2f}x", "at most 1.25x", ratio <= 1.25)


def _storm(node: Node, count: int, chance: random.Random) -> None:
    with node.log.open("a") as log:
        for _ in range(count):
            gpu = chance.randrange(8)
            message = chance.choice(XIDS).format(n=node.jobs[gpu])
            log.write(f"NVRM: Xid (PCI:{node.nvml.pci(gpu)}): {message}\n")


def _faults_read(sink: Sink) -> float:
    request = ExportMetricsServiceRequest.FromString(sink.latest.get("/v1/metrics", b""))
    metrics = (m for r in request.resource_metrics for m in r.scope_metrics[0].metrics)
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
    early, late = max(sizes[: steps // 4]), max(sizes[-steps // 4 :])
    return Row(
        f"Memory over {SOAK_SCRAPES:,} scrapes, {steps:,} jobs and {SOAK_XIDS:,} Xids",
        f"last quarter {late:.1f} MiB",
        f"first quarter {early:.1f} MiB",
        f"{late / early:.2f}x",
        "flat",
        late <= 1.05 * early,
    )


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, serving() as sink:
        yield from _costs(Path(folder), sink)
        yield _soak(Path(folder), sink)
