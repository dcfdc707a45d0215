"""A family that the site describes in its config file."""

from __future__ import annotations

from collections.abc import Sequence

from cgdev.config import Config, CustomFamily
from cgdev.hardware.providers.base import Provider, ScanInput, positions
from cgdev.hardware.sysroot import Sysroot
from cgdev.model.devices import Device, DeviceNode, PciFunction


class Custom(Provider):
    is_configured = True

    def __init__(self, config: Config, description: CustomFamily) -> None:
        super().__init__(config)
        self._description = description
        self.family = f"family.{description.name}"
        self.vendor = description.vendor or description.name
        self.kind = description.kind
        self.mounts = (*description.mounts, *description.libraries)
        self.libraries = description.libraries

    @property
    def prefix(self) -> str:
        return self._description.name

    def claims(self, function: PciFunction, root: Sysroot | None) -> bool:
        return (function.vendor, function.device) in self._description.pci

    def describe(self, function: PciFunction) -> Device:
        device = super().describe(function)
        return device._replace(model=self._description.model or device.model)

    def discover(self, scan: ScanInput) -> list[Device]:
        devices = []
        owners: dict[tuple[int, int], set[str]] = {}
        for index, function in enumerate(scan.functions):
            nodes = tuple(dict.fromkeys(self._nodes(scan.root, function, index)))
            for node in nodes:
                owners.setdefault((node.major, node.minor), set()).add(function.address)
            devices.append(self.describe(function)._replace(nodes=nodes, vendor_index=index))
        return [self._checked(device, owners) for device in devices]

    def _checked(self, device: Device, owners: dict[tuple[int, int], set[str]]) -> Device:
        if not device.nodes:
            return device.unusable(
                f"no device file matches {self.family}.nodes; is its driver loaded?"
            )
        for node in device.nodes:
            if len(owners[node.major, node.minor]) > 1:
                return device.unusable(f"{self.family}.nodes gives {node.path} to several cards")
        return device

    def _nodes(self, root: Sysroot, function: PciFunction, index: int) -> list[DeviceNode]:
        nodes = []
        for pattern in self._description.nodes:
            if pattern.startswith("/"):
                nodes += root.nodes(_filled(pattern, function.address, str(index)))
            else:
                found = map(root.class_file, root.glob(f"{function.directory}/{pattern}"))
                nodes += [node for node in found if node]
        return nodes

    def withheld_majors(self, root: Sysroot, present: bool) -> set[int]:
        patterns = [_filled(p, "*", "*") for p in self._description.nodes if p.startswith("/")]
        return {node.major for node in root.nodes(*patterns)} if present else set()

    def control_files(self, root: Sysroot) -> list[DeviceNode]:
        return root.nodes(*self._description.shared)

    def variables(self, held: Sequence[Device], visible: Sequence[Device]) -> dict[str, str | None]:
        name = self._description.variable
        return {name: positions(held, visible) or None} if name else {}


def _filled(pattern: str, address: str, index: str) -> str:
    return pattern.replace("{pci}", address).replace("{index}", index)
