"""Finds the GPU that a source means. Slurm, NVML and /dev each count them their own way."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from gcm_otel.gpu.inventory import Gpu
from gcm_otel.node import NodeIdentity
from gcm_otel.schedulers import hostlist

from .config import Config, Order
from .model import Device, Slot

log = logging.getLogger(__name__)

_GRES_FOLDERS = ("etc/slurm", "run/slurm/conf", "etc/slurm-llnl")


class Numbering:
    def __init__(self, config: Config, node: NodeIdentity) -> None:
        self._config, self._node = config, node
        self._order = config.slurm_gpu_order
        self._minors: set[int] = set()
        """The device files that Slurm manages, if gres.conf lists them."""
        self._warned = False

    def reload(self) -> None:
        """Read gres.conf, which may have changed since the last job began."""
        usual = [self._node.root / folder / "gres.conf" for folder in _GRES_FOLDERS]
        for path in [self._config.gres_conf] if self._config.gres_conf else usual:
            try:
                order, self._minors = read_gres(path, self._node.name)
            except (OSError, ValueError):
                continue
            if self._config.slurm_gpu_order == "auto":
                self._order = order
            return

    def slots(self, devices: Iterable[Device], gpus: Sequence[Gpu]) -> set[Slot]:
        """`gpus` are in PCI order. A device that none of them matches is left out."""
        found: set[Slot] = set()
        positions = set()
        for device in devices:
            if device.by == "slurm":
                positions.add(int(device.name))
            elif device.by == "pci":
                found.add(Slot(str(device.name), device.instance))
            else:
                for gpu in gpus:
                    if getattr(gpu, device.by) == device.name:
                        found.add(Slot(gpu.pci, device.instance))
                    for mig in gpu.mig or ():
                        if mig.uuid == device.name:
                            found.add(Slot(gpu.pci, mig.gpu_instance))
        return found | self._slurm(positions, gpus) if positions else found

    def _slurm(self, positions: set[int], gpus: Sequence[Gpu]) -> set[Slot]:
        gpus = [gpu for gpu in gpus if gpu.uuid or gpu.index is not None]
        by_minor = {gpu.minor: gpu for gpu in gpus if gpu.minor is not None}
        # A GPU that has gone missing keeps its place in the list that slurmd made.
        files = sorted(self._minors) or range(max(by_minor, default=-1) + 1)
        minor = _pick(positions, [by_minor.get(number) for number in files])
        managed = [gpu for gpu in gpus if not self._minors or gpu.minor in (None, *self._minors)]
        pci = _pick(positions, managed)
        if self._order != "auto":
            return pci if self._order == "pci" else minor
        if pci != minor and not self._warned:
            self._warned = True
            log.warning(
                "jobs: Slurm's GPU numbers can mean two things here, and no gres.conf was read: "
                "set gres_conf or slurm_gpu_order, or GPUs are tagged only while in use"
            )
        return pci & minor


def _pick(positions: set[int], gpus: Sequence[Gpu | None]) -> set[Slot]:
    listed: list[Slot | None] = []
    for gpu in gpus:
        # Each MIG instance takes a position, and is known by its UUID alone.
        listed += [None] * len(gpu.mig) if gpu and gpu.mig else [Slot(gpu.pci) if gpu else None]
    return {slot for at, slot in enumerate(listed) if slot and at in positions}


def read_gres(path: Path, node: str) -> tuple[Order, set[int]]:
    """Slurm sorts GPUs by PCI address if it knows their links, and otherwise by device file."""
    detect: dict[bool, str] = {}
    linked, minors = False, set()
    for line in path.read_text(errors="replace").replace("\\\n", " ").splitlines():
        pairs = re.findall(r'(\w+)\s*=\s*"?([^\s"]+)', line.partition("#")[0])
        fields = {key.lower(): value for key, value in pairs}
        if "include" in line.lower().split()[:1]:
            raise ValueError("the rest of it is elsewhere")
        own = "nodename" in fields
        if own and not {node, node.partition(".")[0]} & set(hostlist.expand(fields["nodename"])):
            continue
        if "autodetect" in fields:
            detect[own] = fields["autodetect"].lower()
        if fields.get("name", "").lower() == "gpu":
            linked |= "links" in fields
            for names in re.findall(r"nvidia(?:\d+|\[[\d,-]+\])", fields.get("file", "")):
                minors |= {int(name.removeprefix("nvidia")) for name in hostlist.expand(names)}
    nvml = detect.get(True, detect.get(False)) == "nvml"
    return "pci" if nvml or linked else "minor", minors
