"""`cgdev topo`: how the accelerators and adapters are linked, and their PCI tree."""

from typing import Any

from cgdev.model.devices import Device
from cgdev.plan import distance

# By the number of levels that two devices share. The words are those of nvidia-smi topo.
KINDS = ("SYS", "SYS", "NODE", "PHB", "PXB", "PXB", "PIX", "CARD")
LEGEND = {
    "HIVE": "a direct link of the vendor's own",
    "CARD": "on one card",
    "PIX": "through one PCI switch",
    "PXB": "through several PCI switches",
    "PHB": "through a host bridge",
    "NODE": "between the host bridges of one NUMA node",
    "SYS": "between NUMA nodes",
}


def link(one: Device, other: Device) -> str:
    if one.id == other.id:
        return "X"
    if one.hive is not None and one.hive == other.hive:
        return "HIVE"
    return KINDS[distance.closeness(one, other)]


def tree(devices: list[Device]) -> dict[str, Any]:
    """Nested labels: NUMA node, host bridge, PCI bridges, device."""
    top: dict[str, Any] = {}
    for device in sorted(devices, key=lambda d: (d.numa, d.bridges, d.pci or "")):
        branch = top.setdefault(f"NUMA {','.join(map(str, device.numa)) or '?'}", {})
        for bridge in device.bridges:
            branch = branch.setdefault(bridge, {})
        branch[f"{device.pci or '-'}  {device.name}  {device.model}"] = {}
    return top
