"""Reads which of the host's PCI functions a libvirt domain has."""

from xml.etree import ElementTree

import msgspec

# The address outside `source` is the guest's. `actual` is a function that a network's pool lent.
_ADDRESSES = (
    "devices/hostdev[@type='pci']/source/address",
    "devices/interface[@type='hostdev']/source/address",
    "devices/interface/actual[@type='hostdev']/source/address",
)


class Domain(msgspec.Struct, frozen=True):
    name: str
    functions: list[str] = []
    live: bool = False
    """From a status file, which exists only while the domain runs."""


def parse_domain(data: bytes) -> Domain:
    """Takes a definition or a status file. Raises `ValueError`."""
    try:
        root = ElementTree.fromstring(data)
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(f"not XML: {error}") from None
    live = root.tag == "domstatus"
    domain = root.find("domain") if live else root
    if domain is None or domain.tag != "domain":
        raise ValueError(f"<{root.tag}> holds no libvirt domain")
    if not (name := domain.findtext("name", "").strip()):
        raise ValueError("the domain has no name")
    if root.get("state") == "shutoff":
        return Domain(name, [], live)
    found = {_function(address) for path in _ADDRESSES for address in domain.iterfind(path)}
    return Domain(name, sorted(found), live)


def _function(address: ElementTree.Element) -> str:
    parts = (address.get(key, "0").strip() for key in ("domain", "bus", "slot", "function"))
    try:
        return "{:04x}:{:02x}:{:02x}.{:x}".format(*map(_number, parts))
    except ValueError:
        raise ValueError(f"not a PCI address: {address.attrib}") from None


def _number(text: str) -> int:
    """As C reads it, and so libvirt: a leading zero means octal."""
    return int(text, 16 if text[:2].lower() == "0x" else 8 if text.startswith("0") else 10)
