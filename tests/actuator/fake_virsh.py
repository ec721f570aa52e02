"""A virsh that records its calls, over hypervisors that are kept in the file $HYPERVISORS."""

import json
import os
import sys
from pathlib import Path

DOMAIN = """<domain><devices>
<disk device='cdrom'><source file='/pool/seed.iso'/></disk>
<disk device='disk'><driver type='qcow2'/><source file='/pool/n001.qcow2'/></disk>
<hostdev type='pci'><source><address domain='0x0000' bus='0x3b' slot='0x00' function='0x0'/></source></hostdev>
</devices></domain>"""
VOLUME = """<volume><key>{0}</key><capacity unit='bytes'>1024</capacity>
<target><format type='qcow2'/></target><backingStore><path>/pool/old</path></backingStore></volume>"""

file = Path(os.environ["HYPERVISORS"])
world = json.loads(file.read_text())
_, _, uri, verb, *words = sys.argv
host = world["hosts"].get(uri) or sys.exit("error: failed to connect to the hypervisor")
domains = host["domains"]
match verb, *words:
    case "list", "--all", "--name":
        print("\n".join(domains) + "\n")
    case "domstate", name:
        print(domains[name])
    case "dumpxml", "--inactive", _:
        print(DOMAIN)
    case ("capabilities",):
        print(f"<capabilities><host><uuid>uuid-of-{uri}</uuid></host></capabilities>")
    case "vol-dumpxml" | "vol-name" | "vol-pool" | "nodedev-dumpxml", name:
        if name not in host["has"]:
            sys.exit(f"error: {name} not found")
        print("default" if verb == "vol-pool" else VOLUME.format(name))
    case _:
        world["changes"].append(" ".join([uri, verb, *words]))
        if verb in ("start", "shutdown", "destroy"):
            assert words[0] in domains
            domains[words[0]] = "running" if verb == "start" else "shut off"
        elif verb == "migrate":
            world["hosts"][words[-1]]["domains"][words[-2]] = domains.pop(words[-2])
        file.write_text(json.dumps(world))
