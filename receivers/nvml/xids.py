"""Waits for the driver's Xid events, and sends each on at once."""

import contextlib
import ctypes
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import pynvml

from .calls import Calls
from .messages import Xid, XidNotice

WINDOW = 1.0
"""Seconds for which repeats of an Xid are counted, and then sent as one."""
IDLE_WAIT = 10.0
"""Seconds of one wait while no Xid is being counted. An event ends it at once."""


def instance_id(number: int) -> int | None:
    return None if number == 0xFFFFFFFF else number


class XidWatch:
    """An event set is not thread-safe, so GPUs that are added after a `start` get another."""

    def __init__(self, notify: Callable[[XidNotice], None]) -> None:
        self._notify = notify
        self._events: Any = None
        self._added: dict[int | None, str] = {}
        self._stopped = False

    def add(self, calls: Calls, handle: object, pci: str) -> bool:
        if self._events is None:
            self._events = calls.call(pynvml.nvmlEventSetCreate, key="event set")
        events, added = self._events, self._added
        if events is None or not calls.call(nvmlDeviceRegisterEvents, handle, events, key="events"):
            return False
        added[_address(handle)] = pci
        return True

    def start(self) -> None:
        if self._added:
            work = self._events, self._added
            self._events, self._added = None, {}
            threading.Thread(target=self._watch, args=work, daemon=True).start()

    def stop(self) -> None:
        self._stopped = True

    def _watch(self, events: object, gpus: dict[int | None, str]) -> None:
        repeats: dict[Xid, int] = {}
        closes = 0.0
        while not self._stopped:
            wait = max(closes - time.monotonic(), 0.0) if repeats else IDLE_WAIT
            xid = _next(events, gpus, wait)
            if self._stopped:  # Its successor has heard the same.
                xid = None
            if xid in repeats:
                repeats[xid] += 1
            elif xid is not None:
                closes = closes if repeats else time.monotonic() + WINDOW
                repeats[xid] = 0
                self._notify(XidNotice(xid, 1, time.time_ns()))
            if repeats and time.monotonic() >= closes:
                repeats = {xid: count for xid, count in repeats.items() if count}
                for xid, count in repeats.items():
                    self._notify(XidNotice(xid, count, time.time_ns()))
                repeats, closes = dict.fromkeys(repeats, 0), time.monotonic() + WINDOW
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlEventSetFree(events)


def nvmlDeviceRegisterEvents(handle: object, events: object) -> bool:  # noqa: N802
    # Xids alone: one unsupported type would void the whole registration.
    pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
    return True


def _next(events: object, gpus: dict[int | None, str], wait: float) -> Xid | None:
    try:
        event = pynvml.nvmlEventSetWait_v2(events, math.ceil(wait * 1000))
    except pynvml.NVMLError as error:
        # With a GPU lost, every wait may fail at once.
        time.sleep(0.01 if error.value == pynvml.NVML_ERROR_TIMEOUT else min(wait, WINDOW))
        return None
    pci = gpus.get(_address(event.device))
    if pci is None or event.eventType != pynvml.nvmlEventTypeXidCriticalError:
        return None
    instances = instance_id(event.gpuInstanceId), instance_id(event.computeInstanceId)
    return Xid(pci, event.eventData, *instances)


def _address(handle: Any) -> int | None:
    """Handles of the same GPU compare unequal; their addresses do not."""
    return ctypes.cast(handle, ctypes.c_void_p).value
