"""Decides which starts and ends of jobs are news.

The accounts are read over a window that overlaps the last, since rows arrive late. The cursor
holds what was told within that window, and the runs that have not ended: nothing older.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from gcm_otel.schedulers.slurm import Job
from gcm_otel.signals import SECOND, Event, Severity
from gcm_otel.text import printable

from .events import JobEnd, JobStart

MAX_EVENTS = 2000
"""In one reading, so that catching up does not overflow an exporter's queue."""


class Cursor(msgspec.Struct, frozen=True):
    floor: int = 0
    """A run that ended before this, and is not in `running`, is history."""
    mark: int = 0
    """The next floor: the time of a complete reading."""
    running: frozenset[str] = frozenset()
    ended: dict[str, int] = {}
    """When each run ended, back to the floor."""


def run_of(job: Job) -> str:
    return f"{job.id}@{job.submit_time}"


def lost_jobs(cursor: Cursor, jobs: Iterable[Job]) -> list[str]:
    """The ids of running jobs that left the window unseen: their end was written very late."""
    return sorted({run.partition("@")[0] for run in cursor.running - set(map(run_of, jobs))})


def advance(
    cursor: Cursor, jobs: Iterable[Job], now: int, lateness: float
) -> tuple[Cursor, list[Event]]:
    running, ended, present = set(cursor.running), dict(cursor.ended), set()
    events: list[Event] = []
    for job in sorted(jobs, key=lambda job: job.start_time or 0):
        run, end = run_of(job), job.end_time
        present.add(run)
        if not (job.start_time and job.nodes) or run in ended:
            continue
        if len(events) >= MAX_EVENTS:
            return Cursor(cursor.floor, cursor.mark, frozenset(running), ended), events
        if run not in running:
            if end and end < cursor.floor:
                continue
            running.add(run)
            events.append(_start(job, job.start_time))
        if end:
            running.remove(run)
            ended[run] = end
            events.append(_end(job, job.start_time, end))
    floor, mark = min(cursor.floor, now), min(cursor.mark, now)
    # The floor moves to a time when the accounts could be read, not to `now - lateness`. So what
    # the controller held back during an outage of any length has `lateness` to arrive.
    if now - mark >= lateness:
        floor, mark = max(floor, mark), now
        running &= present
        ended = {run: end for run, end in ended.items() if end >= floor}
    return Cursor(floor, mark, frozenset(running), ended), events


def _fields(job: Job, start: int) -> dict[str, Any]:
    return {
        "id": job.id,
        "array": job.array,
        "user": job.user or None,
        "account": job.account or None,
        "partition": job.partition or None,
        "name": printable(job.name[:200]) or None,
        "run": run_of(job),
        "nodes": job.nodes,
        "gpus": job.gpus,
        "wait": max(start - job.eligible_time, 0) if job.eligible_time else None,
    }


def _start(job: Job, start: int) -> Event:
    return JobStart(**_fields(job, start)).event(
        printable(f"Job {job.array or job.id} of {job.user} started on {job.nodes}"),
        start * SECOND,
        event_id=f"slurm:{run_of(job)}:start",
    )


def _end(job: Job, start: int, end: int) -> Event:
    record = JobEnd(
        **_fields(job, start),
        state=job.state,
        exit_code=job.exit_code,
        signal=job.signal,
        duration=max(end - start, 0),
    )
    return record.event(
        printable(f"Job {job.array or job.id} of {job.user} ended on {job.nodes}: {job.state}"),
        end * SECOND,
        Severity.WARN if job.state in ("node_fail", "boot_fail") else Severity.INFO,
        event_id=f"slurm:{run_of(job)}:end",
    )
