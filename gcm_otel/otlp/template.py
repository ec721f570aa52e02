"""A protobuf message that is serialized once, with blanks for the numbers that change.

The library writes every tag and length. A blank is a 64-bit fixed-width field, so filling it in
moves nothing around it.
"""

import struct
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import TypeVar

T = TypeVar("T")

# No text holds 0xff, and no varint has a zero byte after it.
_MARK = b"\xff\x00\xff\x00"
_NUMBER = struct.Struct("<I")


def picker(positions: Sequence[int]) -> Callable[[Sequence[T]], tuple[T, ...]]:
    """Like `itemgetter`, but it gives a tuple for any number of positions."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return lambda items: tuple(items[position] for position in positions)


class Blanks:
    """Hands out stand-ins to put into a message. Blank `n` takes the `n`th number of a filling."""

    def __init__(self) -> None:
        self.codes: dict[int, str] = {}

    def integer(self, n: int) -> int:
        """For a `fixed64` or `sfixed64` field."""
        return int(self._stand_in(n, "q"))

    def double(self, n: int) -> float:
        return self._stand_in(n, "d")

    def _stand_in(self, n: int, code: str) -> float:
        self.codes[n] = code
        stand_in: float = struct.unpack(f"<{code}", _NUMBER.pack(n) + _MARK)[0]
        return stand_in


class Template:
    def __init__(self, serialized: bytes, blanks: Blanks) -> None:
        *marked, tail = serialized.split(_MARK)
        texts = [piece[: -_NUMBER.size] for piece in marked]
        numbers = [_NUMBER.unpack(piece[-_NUMBER.size :])[0] for piece in marked]
        codes = (f"{len(text)}s{blanks.codes[n]}" for text, n in zip(texts, numbers, strict=True))
        self._pack = struct.Struct(f"<{''.join(codes)}{len(tail)}s").pack
        self._in_order = picker(numbers)
        shared = {text: text for text in texts}
        self._arguments: list[bytes | float] = [tail] * (2 * len(texts) + 1)
        self._arguments[:-1:2] = [shared[text] for text in texts]

    def fill(self, numbers: Sequence[float]) -> bytes:
        """Raises `struct.error` if a number does not fit its blank."""
        self._arguments[1::2] = self._in_order(numbers)
        return self._pack(*self._arguments)
