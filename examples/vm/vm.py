#!/usr/bin/env python3
"""Rebuilds or migrates the libvirt VM that is a node. The domain has the node's name.

The inventory is two folders, `hosts` and `spares`, with a file for each hypervisor that holds its
libvirt URI. A spare that is taken moves to `hosts`. The machine that a VM left stays there, and is
no spare until you have re-validated it and moved its file.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree


class Failure(Exception):
    pass


class Host:
    def __init__(self, file: Path) -> None:
        self.file, self.uri = file, file.read_text().strip()

    def virsh(self, *arguments: str) -> str:
        command = ["virsh", "--connect", self.uri, *arguments]
        try:
            ran = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                env=os.environ | {"LC_ALL": "C"},  # States are translated.
                timeout=120,
            )
        except subprocess.TimeoutExpired:
            raise Failure(f"{self.file.name}: virsh {arguments[0]} did not finish") from None
        if ran.returncode:
            raise Failure(f"{self.file.name}: virsh {arguments[0]}: {ran.stderr.strip()}")
        return ran.stdout.strip()

    def xml(self, *arguments: str) -> ElementTree.Element:
        return ElementTree.fromstring(self.virsh(*arguments))

    def domains(self) -> list[str]:
        return self.virsh("list", "--all", "--name").splitlines()

    def is_off(self, node: str) -> bool:
        return self.virsh("domstate", node) == "shut off"

    def stop(self, node: str, grace: float) -> None:
        deadline = time.monotonic() + grace
        if grace and self.virsh("domstate", node) == "running":
            self.virsh("shutdown", node)
            while time.monotonic() < deadline and not self.is_off(node):
                time.sleep(1)
        if not self.is_off(node):
            self.virsh("destroy", node)


def locate(inventory: Path, node: str) -> Host:
    found, silent = [], []
    for host in map(Host, sorted((inventory / "hosts").iterdir())):
        try:
            found += [host] if node in host.domains() else []
        except Failure as error:
            silent.append(str(error))
    # A stopped domain may be a stale copy of one that runs, on the same disk, where we cannot see.
    if len(found) != 1 or (silent and found[0].is_off(node)):
        names = ", ".join(host.file.name for host in found) or "no host that answers"
        raise Failure(
            "; ".join([f"cannot tell where {node} is: it is defined on {names}", *silent])
        )
    return found[0]


def disks(domain: ElementTree.Element) -> list[str]:
    sources = domain.findall("devices/disk[@device='disk']/source[@file]")
    return [source.attrib["file"] for source in sources]


def rebuild(host: Host, node: str, image: str) -> None:
    """Replaces the first disk with an empty overlay on the image. Other disks stay."""
    first = host.xml("dumpxml", "--inactive", node).find("devices/disk[@device='disk']")
    if first is None or first.find("driver[@type='qcow2']") is None:
        raise Failure(f"the first disk of {node} is not qcow2")
    if (source := first.find("source[@file]")) is None:
        raise Failure(f"the first disk of {node} is not a file")
    path = source.attrib["file"]
    disk, base = host.xml("vol-dumpxml", path), host.xml("vol-dumpxml", image)
    if disk.findtext("key") == base.findtext("key"):
        raise Failure(f"{node} runs on the image itself")
    # Only an overlay is known to hold nothing but what the VM wrote over a system image.
    if disk.find("backingStore/path") is None:
        raise Failure(f"{path} is not an overlay on an image, so it may be a data disk")
    pool, (kind,) = host.virsh("vol-pool", path), base.findall("target/format")
    size = max(int(volume.findtext("capacity", "0")) for volume in (disk, base))
    host.stop(node, grace=0)
    host.virsh("vol-delete", path)
    backing = ["--backing-vol", image, "--backing-vol-format", kind.attrib["type"]]
    host.virsh("vol-create-as", pool, Path(path).name, str(size), "--format", "qcow2", *backing)
    host.virsh("start", node)


def take_spare(inventory: Path, domain: ElementTree.Element) -> Host:
    """An empty one that sees the VM's disks, and has devices at its PCI addresses."""
    objections = []
    for file in sorted((inventory / "spares").iterdir()):
        try:
            spare, taken = Host(file), inventory / "hosts" / file.name
            if spare.domains() or taken.exists():
                raise Failure(f"{file.name} is in use")
            for path in disks(domain):
                spare.virsh("vol-name", path)
            for address in domain.findall("devices/hostdev[@type='pci']/source/address"):
                at = [int(address.get(k, "0"), 0) for k in ("domain", "bus", "slot", "function")]
                spare.virsh("nodedev-dumpxml", "pci_{:04x}_{:02x}_{:02x}_{:x}".format(*at))
            return Host(file.rename(taken))  # Of two migrations at once, one renames it.
        except (Failure, FileNotFoundError) as error:
            objections.append(str(error))
    raise Failure("; ".join(["no spare can take it", *objections]))


def migrate(host: Host, node: str, inventory: Path, grace: float) -> None:
    """A VM with passed-through GPUs cannot migrate live, since their state cannot be copied. So it
    is shut down, its definition moves, and it boots on the spare. Its disks must be shared."""
    spare = take_spare(inventory, host.xml("dumpxml", "--inactive", node))
    machine = spare.xml("capabilities").findtext("host/uuid")
    host.stop(node, grace)
    host.virsh("migrate", "--offline", "--persistent", "--undefinesource", node, spare.uri)
    spare.virsh("start", node)
    if machine:
        print(f"hardware_id={machine.lower()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("action", choices=["rebuild", "migrate"])
    parser.add_argument("--node", default=os.environ.get("GCM_NODE", ""), help="default: GCM_NODE")
    parser.add_argument("--inventory", type=Path, required=True)
    parser.add_argument("--image", help="for rebuild: the path of a volume on the hypervisor")
    parser.add_argument("--grace", type=float, default=120, help="seconds for a clean shutdown")
    options = parser.parse_args()
    # virsh would read a number as a domain's id.
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", options.node) or options.node.isdigit():
        parser.error("give the node's name, with --node or GCM_NODE")
    if options.action == "rebuild" and not (options.image or "").startswith("/"):
        parser.error("rebuild needs --image, as an absolute path")
    try:
        host = locate(options.inventory, options.node)
        if options.action == "rebuild":
            rebuild(host, options.node, options.image)
        else:
            migrate(host, options.node, options.inventory, options.grace)
    except (Failure, OSError, ValueError, ElementTree.ParseError) as error:
        sys.exit(f"{options.action} of {options.node}: {error}")


if __name__ == "__main__":
    main()
