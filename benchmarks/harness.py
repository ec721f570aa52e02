"""What benchmarks share: timing, and the row that each contributes to the table."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    baseline: str
    ratio: str
    target: str
    met: bool


def cpu_seconds(work: Callable[[], object], calls: int = 1, rounds: int = 5) -> float:
    """This process's CPU time for one call, from the quickest of several rounds."""
    best = float("inf")
    for _ in range(rounds):
        started = time.process_time()
        for _ in range(calls):
            work()
        best = min(best, (time.process_time() - started) / calls)
    return best
