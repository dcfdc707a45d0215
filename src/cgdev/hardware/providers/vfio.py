"""The files of a card that a program drives through VFIO, which belong to its IOMMU group."""

from __future__ import annotations

import os

from cgdev.hardware.sysroot import Sysroot
from cgdev.model.devices import DeviceNode, PciFunction

# In /proc/devices: the groups' files, and since Linux 6.6 those of single functions.
DRIVERS = ("vfio", "vfio-dev")
# The container, and iommufd, which goes with the files of single functions.
SHARED = ("/dev/vfio/vfio", "/dev/iommu")


def group(root: Sysroot, function: PciFunction) -> str | None:
    target = root.link(f"{function.directory}/iommu_group")
    return target and os.path.basename(target)


def files(root: Sysroot, function: PciFunction) -> list[DeviceNode]:
    """The group's file, and then those of all of its functions, which can reach each other."""
    number = group(root, function)
    nodes = root.nodes(f"/dev/vfio/{number}", f"/dev/vfio/noiommu-{number}") if number else []
    if not nodes:
        return []
    members = f"{function.directory}/iommu_group/devices"
    for address in root.names(members):
        nodes += root.class_files(f"{members}/{address}/vfio-dev", "/dev/vfio/devices", "vfio")
    return nodes


def fault(root: Sysroot, function: PciFunction) -> str | None:
    """Why no program can use this function, or None. A vendor's variant of vfio-pci is fine."""
    if "vfio" not in (driver := root.driver(function.directory) or "no driver"):
        return f"{function.address} is bound to {driver}; it needs vfio-pci"
    return None
