"""Node names, and Slurm's notation for lists of them."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Self

from gcm_otel.config import Setting

NODE_NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,252}(?![\s\S])"
"""No name that matches can be taken for an option, a list, a path or shell text."""
MAX_NODES = 200_000

_ITEM = re.compile(r"(?:[^,\[\]\s]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"(\d{1,12})(?:-(\d{1,12}))?")


def is_node_name(name: str) -> bool:
    return re.match(NODE_NAME, name) is not None


def expand(hostlist: str) -> list[str]:
    """`n[01-03,07],login` as names, in order and without repeats. Raises `ValueError`."""
    if _ITEM.sub("", hostlist).strip(", \t\r\n"):
        raise ValueError(f'"{hostlist}" is not a hostlist: its brackets do not match')
    names: dict[str, None] = {}
    for item in _ITEM.findall(hostlist):
        # Odd positions hold what stood between brackets.
        parts = re.split(r"\[(.*?)\]", item, flags=re.DOTALL)
        choices = [_numbers(p, hostlist) if i % 2 else [p] for i, p in enumerate(parts)]
        if len(names) + math.prod(map(len, choices)) > MAX_NODES:
            raise ValueError(f'"{hostlist}" names more than {MAX_NODES:,} nodes')
        names.update(dict.fromkeys(map("".join, itertools.product(*choices))))
    for name in names:
        if not is_node_name(name):
            raise ValueError(f'"{name}" is not a node name')
    return list(names)


def _numbers(ranges: str, hostlist: str) -> list[str]:
    def each() -> Iterator[str]:
        for text in ranges.split(","):
            match = _RANGE.fullmatch(text.strip())
            if match is None or int(match[1]) > int(match[2] or match[1]):
                raise ValueError(f'"{hostlist}" is not a hostlist: "{text}" is not a rising range')
            for number in range(int(match[1]), int(match[2] or match[1]) + 1):
                yield str(number).zfill(len(match[1]))

    return list(itertools.islice(each(), MAX_NODES + 1))


class Hostlist(Setting):
    """A set of nodes, written as `n[001-100],login1`."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.names = frozenset(expand(text))
        if not self.names:
            raise ValueError("the hostlist names no node")

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(text)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __str__(self) -> str:
        return self._text
