"""Reading /sys/class/infiniband. Paths are strings: a scrape reads hundreds of small files."""

import os
import re
from pathlib import Path

import msgspec

from gcm_otel.gpu.pci import pci_address

_STATE = re.compile(rb"(\d{1,3}): ")
_RATE = re.compile(rb"(\d{1,6}(?:\.\d+)?) Gb/sec")


class Port(msgspec.Struct, frozen=True):
    """What identifies a port, and outlives its folder."""

    link_layer: str | None = None
    model: str | None = None
    pci: str | None = None
    virtual: bool = False
    function: str | None = None
    """The whole PCI address, as in `0000:3b:00.1`."""


def list_ports(devices: Path) -> dict[str, str]:
    """The folder of each port, by a name such as `mlx5_0:1`."""
    return {
        f"{device}:{port}": f"{devices}/{device}/ports/{port}"
        for device in _children(str(devices))
        for port in _children(f"{devices}/{device}/ports")
    }


def describe(folder: str) -> Port:
    device = folder.rpartition("/ports/")[0]
    function = _target(f"{device}/device")
    pci = pci_address(function)
    return Port(
        link_layer=_text(f"{folder}/link_layer"),
        model=_text(f"{device}/hca_type"),
        pci=pci,
        virtual=bool(_target(f"{device}/device/physfn")),
        function=function if pci else None,
    )


def is_passed_through(sysfs: Path, function: str | None) -> bool:
    """Whether a driver holds the function for a guest: vfio-pci, a variant of it, or a stub."""
    if function is None:
        return False
    driver = _target(f"{sysfs}/bus/pci/devices/{function}/driver")
    return "vfio" in driver or driver in ("pci-stub", "pciback")


def read(path: str) -> bytes | None:
    """`None` if there is no such file, and empty if it cannot be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 128)
        finally:
            os.close(descriptor)
    except FileNotFoundError:
        return None
    except OSError:
        return b""


def read_state(path: str) -> int | None:
    """The number in `4: ACTIVE`."""
    match = _STATE.match(read(path) or b"")
    return int(match[1]) if match else None


def read_rate(path: str) -> float | None:
    """The Gb/s in `400 Gb/sec (4X NDR)`."""
    match = _RATE.match(read(path) or b"")
    return float(match[1]) if match else None


def _target(link: str) -> str:
    """The last name in what a link points at; empty if it is no link."""
    try:
        return os.readlink(link).rstrip("/").rpartition("/")[2]  # noqa: PTH115
    except OSError:
        return ""


def _text(path: str) -> str | None:
    return (read(path) or b"").decode(errors="replace").strip() or None


def _children(folder: str) -> list[str]:
    # Any other error is raised: a folder that cannot be listed has not lost its ports.
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
