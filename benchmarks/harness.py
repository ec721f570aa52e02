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


def cpu_seconds(*works: tuple[Callable[[], object], int], rounds: int = 10) -> list[float]:
    """For each work and its calls in a round, the CPU time of one call in its quickest round.

    They take turns, since a shared machine's speed can halve from one second to the next.
    """
    best = [float("inf")] * len(works)
    for _ in range(rounds):
        for at, (work, calls) in enumerate(works):
            started = time.process_time()
            for _ in range(calls):
                work()
            best[at] = min(best[at], (time.process_time() - started) / calls)
    return best
