"""Ways to cut a list of nodes into groups."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from .evidence import Group

MAX_WINDOWS = 8


def parts(nodes: Sequence[int], count: int, *, equal: bool = False) -> list[Group]:
    """Runs of neighbours, the larger first. Equal parts leave the last few nodes out."""
    total = len(nodes) - len(nodes) % count if equal else len(nodes)
    edges = [-(-total * index // count) for index in range(count + 1)]
    return [frozenset(nodes[start:end]) for start, end in pairwise(edges) if end > start]


def chunks(nodes: Sequence[int], size: int, *, equal: bool = False) -> list[Group]:
    """As many groups of at least this size as there can be."""
    if len(nodes) < size:
        return []
    count = len(nodes) // size
    return parts(nodes[: count * size] if equal else nodes, count)


def windows(nodes: Sequence[int], size: int) -> Iterator[Group]:
    """Overlapping groups, for when two do not fit side by side."""
    count, ring = min(len(nodes), MAX_WINDOWS), [*nodes, *nodes]
    for index in range(count if size <= len(nodes) else 0):
        start = index * len(nodes) // count
        yield frozenset(ring[start : start + size])


def crossings(nodes: Sequence[int], *, equal: bool = False) -> list[Group]:
    """Six halves, such that any two nodes share one. Equal ones borrow nodes to match in size."""
    a, b, c, d = [*parts(nodes, 4), *[Group()] * 4][:4]
    halves = [a | b, c | d, a | c, b | d, a | d, b | c]
    if not equal:
        return halves
    size = max(map(len, halves))
    return [half.union(sorted(set(nodes) - half)[: size - len(half)]) for half in halves]
