"""What each device is for, where that depends on the rest of the node or on the site."""

from __future__ import annotations

from collections.abc import Iterable

from cgdev.hardware.sysroot import Sysroot
from cgdev.model.devices import Device, PciFunction, pci_address

VGA = 0x0300
REASONS = {
    "integrated": "it is inside the CPU",
    "display": "it is for the display",
    "management": "it is for management, not for jobs",
    "excluded": "the config excludes it",
}


def with_display(
    root: Sysroot, devices: list[Device], functions: Iterable[PciFunction]
) -> list[Device]:
    """The card that shows the console is for the display, if others have no output for one.

    Where all are graphics cards, as in a workstation, all are there to compute.
    """
    graphics = {function.address for function in functions if function.class_id == VGA}
    gpus = [device for device in devices if device.kind == "gpu" and device.role == "compute"]
    if all(gpu.pci in graphics for gpu in gpus):
        return devices
    shown = {
        g.id for g in gpus if g.pci in graphics and root.text(f"{g.directory}/boot_vga") == "1"
    }
    return [d._replace(role="display") if d.id in shown else d for d in devices]


def is_named(device: Device, entry: str) -> bool:
    return not device.spellings.isdisjoint((entry.lower(), pci_address(entry)))


def with_exclusion(device: Device, exclude: Iterable[str]) -> Device:
    """An excluded adapter is no longer shared, so that jobs are denied it."""
    if any(is_named(device, entry) for entry in exclude):
        device = device._replace(role="excluded", exclusive=True)
    if device.is_for_jobs or not device.working:
        return device
    return device._replace(state="excluded", reason=REASONS[device.role])
