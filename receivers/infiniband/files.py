"""Small files that are read at every scrape.

Opening a sysfs file costs several times more than reading it, and a read at offset 0 asks the
driver afresh, so they stay open. That holds no reference to the driver: once the device has gone,
a read fails.
"""

import os
import time
import weakref
from collections.abc import Sequence

from gcm_otel.signals import SECOND

Stamp = tuple[int, int]
_SIZE = 128


def stamp(folder: str) -> Stamp | None:
    """Stays the same for as long as the folder holds the same files. `None` if that cannot be
    told: a folder that has just changed may change again within one tick of its clock."""
    try:
        status = os.stat(folder)  # noqa: PTH116
    except OSError:
        return None
    at_rest = time.time_ns() - status.st_ctime_ns > SECOND
    return (status.st_ino, status.st_ctime_ns) if at_rest else None


class Files:
    """They are closed when the last thread lets go of this object, and so never under a read."""

    def __init__(self, folder: str, names: Sequence[str]) -> None:
        self._folder, self._names = folder, names
        self._stamp: Stamp | None = None
        self._open: dict[str, int] = {}
        weakref.finalize(self, _close, self._open)

    def read(self, keep_open: bool = False) -> dict[str, bytes]:
        """Those that exist. One that cannot be read is empty."""
        now = stamp(self._folder) if keep_open else None
        if now is not None and now == self._stamp:
            try:
                return {name: os.pread(file, _SIZE, 0) for name, file in self._open.items()}
            except OSError:
                pass
        _close(self._open)
        texts = {}
        for name in self._names:
            try:
                self._open[name] = os.open(f"{self._folder}/{name}", os.O_RDONLY)
                texts[name] = os.read(self._open[name], _SIZE)
            except FileNotFoundError:
                pass
            except OSError:
                texts[name], now = b"", None
        self._stamp = now
        if now is None:
            _close(self._open)
        return texts


def _close(files: dict[str, int]) -> None:
    while files:
        os.close(files.popitem()[1])
