"""AWS Inferentia and Trainium.

The number in /dev/neuronN comes from the hardware's routing id, and is the device's identity.
sysfs does not link it to a PCI function; only an ioctl does.
"""

from __future__ import annotations

import fcntl
import os
import struct
from collections.abc import Sequence

from cgdev.errors import NodeFaultError
from cgdev.hardware.providers.base import Provider, ScanInput
from cgdev.hardware.sysroot import Sysroot
from cgdev.model.devices import Device, PciFunction, PlacementRule, Pool, format_pci
from cgdev.system.files import closing

CLASS = "/sys/class/neuron_device"
# _IOR('N', 106, a pointer), on a relative index (in), domain, bus, slot and function.
ASK_ADDRESS, ADDRESS_LAYOUT = 0x80084E6A, "=IIIBB2x"
DRIVER, IOCTL_SECONDS = "the Neuron driver", 10
# From Trainium2 on, a job's own setting decides how many cores its runtime counts.
CORES = {"AWS Inferentia": 4, "AWS Trainium": 2, "AWS Inferentia2": 2}


class Neuron(Provider):
    family = "neuron"
    vendor = "amazon"
    kind = "npu"
    drivers = ("neuron",)
    leased_files = {"/dev/neuron{index}": range(64)}
    pci_drivers = ("neuron-driver", "neuron")
    gres_autodetect = {"nrt": "file"}
    models = {
        **dict.fromkeys(range(0x7064, 0x7068), "AWS Inferentia"),
        0x7164: "AWS Trainium",
        0x7264: "AWS Inferentia2",
        0x7364: "AWS Trainium2",
        **dict.fromkeys((0x7564, 0x7565), "AWS Trainium3"),
    }

    def claims(self, function: PciFunction, root: Sysroot | None) -> bool:
        return function.vendor == 0x1D0F and function.device in self.models

    def discover(self, scan: ScanInput) -> list[Device]:
        if not scan.functions:
            return []
        nodes = scan.root.class_files(CLASS, "/dev", "neuron")
        numbers = {int(node.path.removeprefix("/dev/neuron")): node for node in nodes}
        known = {card.id: card.pci for card in scan.recorded}
        ids = {number: f"neuron/{number}" for number in numbers}
        # Opening every device is too slow for a job's start, which uses the recorded addresses.
        ask = [n for n in numbers if scan.thorough or ids[n] not in known]
        known.update({ids[n]: address for n, address in _addresses(scan.root, ask).items()})

        cards = {function.address: self.describe(function) for function in scan.functions}
        unplaced = self.describe(scan.functions[0])._replace(
            pci=None, numa=(), bridges=(), socket=None
        )
        devices = []
        for number, node in numbers.items():
            address = known.get(ids[number])
            if address is None or address in cards:
                card = cards.pop(address) if address else unplaced
                devices.append(card._replace(id=ids[number], nodes=(node,), vendor_index=number))
        if any(device.pci is None for device in devices):
            return devices  # Any remaining function may be a device with no known address.
        recorded_ids = {address: identity for identity, address in known.items()}
        gone = (i for i, address in known.items() if address is None and i not in ids.values())
        for function in scan.functions:
            if function.address in cards:
                identity = recorded_ids.get(function.address) or next(gone, function.address)
                devices.append(self.card(scan.root, function)._replace(id=identity))
        return devices

    def variables(self, held: Sequence[Device], visible: Sequence[Device]) -> dict[str, str | None]:
        # The driver counts cores from the first device that the runtime opens. Leaving the variable
        # unset is right for a confined job, however the count comes out.
        cores = CORES.get(held[0].model) if held and len(held) < len(visible) else None
        selection = None
        if cores:
            starts = [(device.vendor_index or 0) * cores for device in held]
            if starts[-1] - starts[0] == (len(starts) - 1) * cores:
                selection = f"{starts[0]}-{starts[-1] + cores - 1}"
            else:
                selection = ",".join(f"{start}-{start + cores - 1}" for start in starts)
        return {"NEURON_RT_VISIBLE_CORES": selection, "AWS_NEURON_VISIBLE_DEVICES": None}

    def placement_rule(
        self, devices: Sequence[Device], free: frozenset[str], count: int
    ) -> PlacementRule | None:
        ids = {d.vendor_index: d.id for d in devices if d.vendor_index is not None}
        if not ids:
            return None  # An XML file has no device numbers.
        pools = []
        for start in ids:
            # Prefer the first place in the shortest run of free devices.
            low, high = start, start + count
            while ids.get(low - 1) in free:
                low -= 1
            while ids.get(high) in free:
                high += 1
            window = frozenset(ids[n] for n in range(start, start + count) if n in ids)
            pools.append(Pool(window, 2 * (high - low) + (low < start)))
        return PlacementRule("a Neuron job's devices must have consecutive numbers", pools)


def _addresses(root: Sysroot, numbers: list[int]) -> dict[int, str]:
    # A sysroot's device files would open this machine's drivers, so do not open them.
    if not (numbers and root.can_ask(DRIVER, not root.prefix)):
        return {}
    try:
        found = root.ask(DRIVER, lambda: [*map(_ask, numbers)], IOCTL_SECONDS)
    except NodeFaultError:
        return {}
    return {number: address for number, address in zip(numbers, found) if address}


def _ask(number: int) -> str | None:
    try:
        # To this driver, write-only means a query: it takes no process slot and waits for no reset.
        with closing(os.open(f"/dev/neuron{number}", os.O_WRONLY)) as descriptor:
            reply = fcntl.ioctl(descriptor, ASK_ADDRESS, bytes(struct.calcsize(ADDRESS_LAYOUT)))
    except OSError:
        return None  # The device works without an address; only its place is unknown.
    return format_pci(*struct.unpack(ADDRESS_LAYOUT, reply)[1:])
