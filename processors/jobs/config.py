"""The settings of the `jobs` processor."""

from pathlib import Path
from typing import Literal

from gcm_otel.config import Duration, Settings
from gcm_otel.config.values import require_positive

Order = Literal["auto", "pci", "minor"]

MONITORS = (
    "nvidia-smi",
    "nvidia-persistenced",
    "nvidia-device-plugin",
    "nvidia-cuda-mps-server",
    "nv-hostengine",
    "nv-fabricmanager",
    "dcgm-exporter",
    "gpu-feature-discovery",
    "gcm-otel",
    "nvtop",
)


class Config(Settings, kw_only=True):
    prolog_dir: Path | None = None
    """Where the prolog writes a file for each job. Default: /run/gcm-otel/jobs under the root."""
    mapping_dir: Path | None = None
    """dcgm-exporter's job-mapping folder, if the site fills one."""
    kubelet_socket: Path | None = None
    """Default: /var/lib/kubelet/pod-resources/kubelet.sock under the root, if it exists."""
    slurm_gpu_order: Order = "auto"
    """How Slurm numbers the GPUs: by `pci` address, by `minor` number, or as gres.conf implies."""
    gres_conf: Path | None = None
    """Default: the first in /etc/slurm, /run/slurm/conf and /etc/slurm-llnl under the root."""
    interval: Duration = Duration(60)
    """Time between questions to the kubelet, and checks that jobs are alive. Both also happen
    whenever the processes on a GPU change."""
    stale_after: Duration = Duration(1800)
    """How long a prolog's file counts while its job has no process on the node, and how long
    the jobs of a source that cannot be read are kept."""
    linger: Duration = Duration(30)
    """How long the summary of a job that has ended waits for late faults."""
    node_metrics: tuple[str, ...] = (
        "gcm.ib.down",
        "gcm.ib.degraded",
        "gcm.ib.link_downs",
        "gcm.gpu.missing",
        "gcm.gpu.driver.hung",
    )
    """Metrics of rails or of the whole node that carry all the node's jobs, as do their alerts."""
    monitors: tuple[str, ...] = ()
    """Programs that touch GPUs which are not theirs, so that their pid says nothing of a job.
    NVIDIA's own, such as nvidia-smi and nv-hostengine, are known already."""

    def __post_init__(self) -> None:
        require_positive(self, "interval", "stale_after")
