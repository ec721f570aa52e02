"""Whether a job still has any process on the node, on a GPU or not."""

from collections.abc import Iterable
from dataclasses import dataclass

from gcm_otel.signals import SECOND

from .processes import Process, ProcessTable

_SEARCH_EVERY = 300 * SECOND


@dataclass(slots=True)
class Sighting:
    pid: int | None = None
    """One of the job's processes. While it lives, there is no need to search for another."""
    seen_ns: int = 0
    searched_ns: int = 0


class Presence:
    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self.jobs: dict[str, Sighting] = {}
        """Those that have been looked for."""

    async def check(self, keys: Iterable[str], known: Iterable[Process], now: int) -> None:
        """Look for these jobs, first among the `known` processes, and forget all others."""
        jobs = {key: self.jobs.get(key) or Sighting() for key in keys}
        at_hand = {process.job.key: process.pid for process in known if process.job}
        lost = {}
        for key, sighting in jobs.items():
            pids = filter(None, (sighting.pid, at_hand.get(key)))
            if pid := next(filter(self._table.alive, pids), None):
                sighting.pid, sighting.seen_ns = pid, now
            elif sighting.pid is not None or abs(now - sighting.searched_ns) >= _SEARCH_EVERY:
                lost[key] = sighting
        if lost:
            found = {p.job.key: p.pid for p in reversed(await self._table.survey()) if p.job}
            for key, sighting in lost.items():
                sighting.pid, sighting.searched_ns = found.get(key), now
                if key in found:
                    sighting.seen_ns = now
        self.jobs = jobs

    def gone(self, key: str) -> bool:
        return key in self.jobs and self.jobs[key].pid is None
