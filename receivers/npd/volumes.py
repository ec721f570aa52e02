"""Tells a pod's volume from the node's own disks."""

import contextlib
import re
from pathlib import Path

# Where the kubelet mounts volumes, whatever its root folder is.
_VOLUME = re.compile(r"/pods/[^/]+/(?:volumes|volume-subpaths)/|/plugins/kubernetes\.io/")


def is_pod_volume(root: Path, device: str) -> bool:
    """Whether the block device, as the kernel names it, is mounted for pods and nothing else."""
    try:
        # Process 1 of the host's /proc shows the host's mounts, even from a container.
        mounts = (root / "proc/1/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return False
    points = []
    for line in mounts:
        head, _, tail = (part.split() for part in line.partition(" - "))
        if len(head) > 4 and len(tail) > 1:
            name = tail[1].removeprefix("/dev/")
            with contextlib.suppress(OSError):
                name = (root / "sys/dev/block" / head[2]).readlink().name
            if name == device:
                points.append(head[4])
    return bool(points) and all(map(_VOLUME.search, points))
