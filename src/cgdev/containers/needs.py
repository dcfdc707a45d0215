"""All that a container needs for some devices, each file checked against a fresh stat."""

from cgdev.errors import NodeFaultError
from cgdev.hardware.inventory import Inventory
from cgdev.hardware.providers.base import DriverFiles
from cgdev.model.devices import Device, DeviceNode

MOUNT_OPTIONS = ["ro", "bind", "nosuid", "nodev"]
PREPARE = "run cgdev prepare"


def own_files(inventory: Inventory, device: Device) -> dict[str, DeviceNode]:
    """The device's own files, by their paths in the container."""
    root, provider = inventory.machine, inventory.providers[device.family]
    for node in provider.main_files(device):
        if root.node(node.path) != node:
            raise NodeFaultError(f"{node.path} of {device.name} is absent or stale; {PREPARE}")
    return {provider.path_in_container(n): n for n in device.nodes if root.node(n.path) == n}


def for_family(inventory: Inventory, devices: list[Device]) -> DriverFiles:
    """What these devices of one family need beside their own files."""
    root, family = inventory.machine, devices[0].family
    for path, node in inventory.needed_controls(family).items():
        if node is None or root.node(path) != node:
            raise NodeFaultError(f"{path} is absent or stale; {PREPARE}")
    controls = [n for n in inventory.control_files.get(family, []) if root.node(n.path) == n]
    return inventory.providers[family].driver_files(root, devices, controls)
