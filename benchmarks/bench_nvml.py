"""The CPU time of one scrape of eight GPUs, over a fake library that itself takes none."""

import asyncio
import tempfile
import time
from collections.abc import Iterator

from benchmarks.agent_rig import cpu_used
from benchmarks.harness import Row, cpu_seconds
from tests.support import harness
from tests.support.fake_nvml import FakeNvml, users

SCRAPES = 500


async def _scrape(nvml: FakeNvml) -> tuple[float, float]:
    """Seconds in the agent, and in the child."""
    receiver = harness.build("receiver", "nvml", {"library": nvml.library})
    await receiver.once()
    (pid,) = users(nvml)
    agent, child = time.process_time(), cpu_used(pid)
    for _ in range(SCRAPES):
        await receiver.once()
        receiver.emitted.clear()
    agent, child = time.process_time() - agent, cpu_used(pid) - child
    await receiver.close()
    return agent / SCRAPES, child / SCRAPES


def _wrapper(nvml: FakeNvml) -> float:
    """The same fields, and no other value, through pynvml's own wrapper."""
    import ctypes

    import pynvml

    pynvml.nvmlLib = ctypes.CDLL(str(nvml.library))
    pynvml.nvmlInit()
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(8)]
    fields = [82, 74, 75, 269, 270, 271, 138, 139, 230, 91]
    by_link = [(field, link) for field in (165, 161, 162, 163) for link in range(18)]

    def read() -> None:
        for handle in handles:
            for entry in pynvml.nvmlDeviceGetFieldValues(handle, fields + by_link):
                _ = entry.nvmlReturn, entry.valueType, entry.value.ullVal

    return cpu_seconds((read, 20))[0]


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        nvml = FakeNvml(folder)
        for gpu in range(8):
            nvml.processes(gpu, [1000 + gpu])
        agent, child = asyncio.run(_scrape(nvml))
        baseline = _wrapper(nvml)
    ours = agent + child
    yield Row(
        "Scrape eight GPUs through NVML",
        f"{ours * 1000:.1f} ms (agent {agent * 1000:.1f}, child {child * 1000:.1f})",
        f"pynvml's wrapper, for the fields alone: {baseline * 1000:.1f} ms",
        f"{ours / baseline:.1f}x the time",
        "",
        True,
    )
