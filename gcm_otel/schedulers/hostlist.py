"""Node names, and Slurm's notation for lists of them."""

import itertools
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
        raise ValueError(f"{_quoted(hostlist)} is not a hostlist: its brackets do not match")
    names: dict[str, None] = {}
    room = MAX_NODES  # Repeats use it up too, since they cost as much time.
    for item in _ITEM.findall(hostlist):
        choices, count = [], 1
        # Odd positions hold what stood between brackets.
        for i, part in enumerate(re.split(r"\[(.*?)\]", item, flags=re.DOTALL)):
            choices.append(_numbers(part, hostlist) if i % 2 else [part])
            count *= len(choices[-1])
            if count > room:
                raise ValueError(f"{_quoted(hostlist)} names more than {MAX_NODES:,} nodes")
        room -= count
        for name in map("".join, itertools.product(*choices)):
            if not is_node_name(name):
                raise ValueError(f"{_quoted(name)} is not a node name")
            names[name] = None
    return list(names)


def _quoted(text: str) -> str:
    return f'"{text}"' if len(text) <= 300 else f'"{text[:300]}..."'


def _numbers(ranges: str, hostlist: str) -> list[str]:
    def each() -> Iterator[str]:
        for text in ranges.split(","):
            match = _RANGE.fullmatch(text.strip())
            if match is None or int(match[1]) > int(match[2] or match[1]):
                raise ValueError(
                    f"{_quoted(hostlist)} is not a hostlist: {_quoted(text)} is not a rising range"
                )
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
