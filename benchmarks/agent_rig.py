"""A real agent over fake hardware, a sink for what it sends, and its processes' costs."""

import contextlib
import gzip
import http.server
import os
import re
import shutil
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from gcm_otel import jobfiles
from tests.jobs.rig import UPTIME, V2, spawn
from tests.support import sysfs
from tests.support.fake_nvml import FakeNvml, users
from tests.support.harness import GCM_OTEL, gcm_otel, process, wait_for, write_yaml


class Sink(http.server.ThreadingHTTPServer):
    """Takes OTLP over HTTP on loopback, and does as little with it as it can."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Accept)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: Counter[str] = Counter()
        self.latest: dict[str, bytes] = {}
        """The last request, unzipped, with the points of the `gpus` and of the `rails`."""


class _Accept(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Sink

    def do_POST(self) -> None:
        body, kind = self.rfile.read(int(self.headers["Content-Length"])), self.path
        if self.headers["Content-Encoding"] == "gzip" and kind == "/v1/metrics":
            body = gzip.decompress(body)
            kind = "gpus" if b"hw.power" in body else "rails" if b"hw.network.up" in body else kind
        self.server.latest[kind] = body
        self.server.requests[kind] += 1
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")


@contextlib.contextmanager
def serving() -> Iterator[Sink]:
    with Sink() as sink:
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        try:
            yield sink
        finally:
            sink.shutdown()


class Node:
    """Eight GPUs with a Slurm job each, eight rails and a kernel log."""

    def __init__(self, root: Path) -> None:
        self.root, self.nvml, self.log = root, FakeNvml(root), root / "kern.log"
        self.pids: list[int] = []
        """The agent's, and its child's."""
        self.jobs: dict[int, int] = {}
        """By GPU. A job's id is also the pid of its process."""
        self._last_job = 1000
        sysfs.rails(root / "sys")
        self.log.touch()
        for gpu in range(8):
            self.start_job(gpu)
        (root / "proc/uptime").write_text(f"{UPTIME} 0")

    def start_job(self, gpu: int) -> None:
        folder, ended = self.root / "run/gcm-otel/jobs", self.jobs.get(gpu)
        job = self.jobs[gpu] = self._last_job = self._last_job + 1
        spawn(self.root, job, V2.format(job))
        self.nvml.processes(gpu, [job])
        if ended:
            jobfiles.remove({"SLURM_JOB_ID": str(ended)}, folder)
            shutil.rmtree(self.root / f"proc/{ended}")
        jobfiles.write({"SLURM_JOB_ID": str(job), "SLURM_JOB_GPUS": str(gpu)}, folder)

    @contextlib.contextmanager
    def agent(self, sink: Sink, gpus_every: str, rails_every: str) -> Iterator[None]:
        parts = {
            "receivers": {
                "nvml": {"library": self.nvml.library, "interval": gpus_every},
                "infiniband": {"interval": rails_every},
                "kmsg": {"path": self.log},
            },
            "processors": {
                "jobs": {"slurm_gpu_order": "pci", "linger": "1s"},
                **dict.fromkeys(("stragglers", "xid", "classify")),
            },
            "exporters": {"otlphttp": {"endpoint": sink.url, "compression": "gzip"}},
        }
        pipelines = {"health": {role: list(names) for role, names in parts.items()}}
        service = {"root": self.root, "state_dir": self.root / "state", "pipelines": pipelines}
        config = write_yaml(self.root / "agent.yaml", {**parts, "service": service})
        # An installed package has its bytecode, and compiling it would leave memory behind.
        env = {"PYTHONPYCACHEPREFIX": str(self.root.parent / "pyc"), "PYTHONDONTWRITEBYTECODE": ""}
        first = gcm_otel("run", "--once", "-c", config, env=env)
        if first.returncode:
            raise RuntimeError(f"the agent failed: {first.stderr}")
        sink.requests.clear()
        with process([*GCM_OTEL, "run", "-c", config], self.root / "agent.log", env) as agent:
            wait_for(lambda: sink.requests["gpus"] > 20)
            self.pids = [agent.pid, *users(self.nvml)]
            yield


def cpu_used(pid: int) -> float:
    """Seconds so far, in all threads."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def memory(pid: int, field: str = "Pss") -> float:
    """MiB."""
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return int(re.findall(rf"^{field}: +(\d+)", rollup, re.MULTILINE)[0]) / 1024
