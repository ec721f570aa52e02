"""Points about a cluster's queue."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable

from gcm_otel.schedulers.slurm import Job
from gcm_otel.signals import SECOND, Batch, Subject

from . import metrics

_STATES = {
    "pending": (
        "pending",
        "requeued",
        "requeue_fed",
        "requeue_hold",
        "resv_del_hold",
        "special_exit",
    ),
    "running": ("running", "configuring", "resizing", "signaling"),
    "suspended": ("suspended", "stopped"),
    "completing": ("completing", "stage_out"),
    "other": (),
}
_GROUP = {state: group for group, states in _STATES.items() for state in states}
_ENDED = frozenset(
    {
        *("boot_fail", "cancelled", "completed", "deadline", "failed", "launch_failed"),
        *("node_fail", "out_of_memory", "preempted", "revoked", "timeout"),
    }
)
_NOT_FREE = ("held", "hold", "dependency", "begintime")


def record_queue(
    batch: Batch, cluster: Subject, jobs: Iterable[Job], partitions: Iterable[str]
) -> set[str]:
    """Returns the states that were not recognised. An empty partition gets zeros."""
    now = batch.time_ns // SECOND
    counts: Counter[tuple[str, str]] = Counter()
    gpus: Counter[str] = Counter()
    waits: defaultdict[str, Counter[int]] = defaultdict(Counter)
    strange = set()
    for job in jobs:
        if job.state in _ENDED:
            continue
        # Counting a job in each partition that it may run in would make the sum wrong.
        partition, group = job.partition.partition(",")[0], _GROUP.get(job.state, "other")
        counts[partition, group] += job.tasks
        if group == "other":
            strange.add(job.state)
        elif group == "pending":
            gpus[partition] += (job.gpus or 0) * job.tasks
            free = not any(word in job.reason.lower() for word in _NOT_FREE)
            if free and job.eligible_time and job.eligible_time <= now:
                waits[partition][now - job.eligible_time] += job.tasks
    for partition in sorted({*partitions, *(partition for partition, _ in counts)}):
        for group in _STATES:
            batch.record(cluster.series(metrics.JOBS, partition, group), counts[partition, group])
        batch.record(cluster.series(metrics.QUEUE_GPUS, partition), gpus[partition])
        for statistic, wait in _statistics(waits[partition]).items():
            batch.record(cluster.series(metrics.QUEUE_WAIT, partition, statistic), wait)
    return strange


def _statistics(waits: Counter[int]) -> dict[str, int]:
    ordered = sorted(waits) or [0]
    below = list(itertools.accumulate(waits[wait] for wait in ordered))
    return {"median": ordered[bisect.bisect_left(below, below[-1] / 2)], "max": ordered[-1]}
