"""The compute processes on one GPU."""

from ctypes import byref, c_uint
from typing import Any

import pynvml

from gcm_otel.gpu.inventory import GpuProcess

from .calls import Calls, Prepared
from .queries import cell
from .xids import instance_id


class Processes:
    """Keeps a buffer with room to spare, and so asks once where pynvml first asks for the size."""

    def __init__(self, handle: object) -> None:
        self._handle, self._count = handle, c_uint()
        self._reserve(4)

    def _reserve(self, room: int) -> None:
        array = (pynvml.c_nvmlProcessInfo_v3_t * room)()
        name = "nvmlDeviceGetComputeRunningProcesses_v3"
        self.call = Prepared(name, byref(self._count), array)
        self._rows: list[tuple[Any, Any]] = [
            (cell(row, "pid"), cell(row, "gpuInstanceId")) for row in array
        ]

    def read(self, calls: Calls) -> tuple[GpuProcess, ...] | None:
        for _ in range(3):
            self._count.value = len(self._rows)
            if calls.make(self.call, self._handle):
                rows = self._rows[: self._count.value]
                return tuple([GpuProcess(pid.value, instance_id(gi.value)) for pid, gi in rows])
            if not len(self._rows) < self._count.value <= 2**16:
                break
            self._reserve(2 * self._count.value)
        return None
