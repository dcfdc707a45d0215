"""Which devices Slurm means by an index.

An index is a position in a list that slurmd builds for each GRES name. If `slurmd -G` gave no
answer, the list is worked out from Slurm's files. The types come in the order of the node's Gres=
in slurm.conf. Each type is filled up to its count from the Name= and then the NodeName= lines.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterable

from cgdev.errors import ConfigError, DeviceFaultError, NodeFaultError, some
from cgdev.hardware.inventory import Inventory
from cgdev.model.devices import Device, DeviceNode
from cgdev.schedulers.slurm import autodetect
from cgdev.schedulers.slurm.conf import REMEDY, Conf, Line, Release, Slot
from cgdev.schedulers.slurm.slurmd import Order

GPU = "gpu"
# These GRES are slices of GPUs. A slice has the index of its GPU.
GPU_SLICES = ("mps", "shard")


class NodeGres:
    def __init__(
        self,
        conf: Conf,
        inventory: Inventory,
        slurmd_order: Order | None,
        release: Callable[[], Release],
    ) -> None:
        """`release` returns Slurm's version, and is called only if the order depends on it."""
        self._conf, self._inventory, self._release = conf, inventory, release
        self._slurmd_order, self.is_from_slurmd = slurmd_order, slurmd_order is not None
        self._counts = (
            None if self.is_from_slurmd or not conf.node_line else _counts(conf.node_line)
        )
        self._listed = {
            name: [slot for slot in slots if slot.files]
            for name, slots in (slurmd_order or {}).items()
        }
        self._autodetect = "off"
        lines = [] if self.is_from_slurmd else conf.sibling("gres.conf")
        for line in lines:
            if line.rest or line.kind not in ("name", "nodename", "autodetect"):
                raise ConfigError(
                    f"{line.where}: expected Name=, NodeName= or AutoDetect= and more KEY=VALUE "
                    f"pairs, not {line.rest or line.kind!r}"
                )
        general = [line for line in lines if line.kind != "nodename"]
        for line in general + [x for x in lines if x.kind == "nodename" and x.is_for(conf.node)]:
            if line.kind != "name":
                self._autodetect = line.values.get("autodetect", self._autodetect).lower()
                self._autodetect = self._autodetect.partition(",")[0]
            if "name" in line.values:
                self._listed.setdefault(line.values["name"].lower(), []).extend(_slots(line))

    @property
    def names(self) -> list[str]:
        return list(self._listed if self._counts is None else self._counts)

    @property
    def has_slices(self) -> bool:
        return any(name in GPU_SLICES for name in self.names)

    def is_shared(self, name: str, index: int) -> bool:
        """Can Slurm give the device at this position to several jobs?"""
        listed = self._conf.node_line.values.get("gres", "") if self._conf.node_line else ""
        types = re.findall(rf"(?:^|,){re.escape(name)}:?([^,:]*):no_consume", listed.lower())
        is_unconsumed = any(
            kind in ("", *(slot.type for slot in self.slots(name)[index : index + 1]))
            for kind in types
        )
        return is_unconsumed or (name == GPU and self.has_slices)

    def has_gpu_types(self) -> bool:
        if self._counts is None:
            return self._autodetect != "off" or len({s.type for s in self._listed.get(GPU, [])}) > 1
        return len(self._counts.get(GPU, {})) > 1

    def others(self) -> list[str]:
        """The GRES names, other than gpu, whose devices a job can open only with a lease."""
        return [n for n in self.names if n not in (GPU, *GPU_SLICES) and self._is_ours(n)]

    def files(self) -> list[str]:
        """The device files that Slurm itself can deny a job."""
        lists = [self.slots(GPU) if GPU in self.names else [], *self._listed.values()]
        return sorted({file for slots in lists for slot in slots for file in slot.files})

    def lists_any(self, devices: Iterable[Device]) -> bool:
        slots = [slot for name in self.names for slot in self._listed.get(name, [])]
        listed = {self._number(file) for slot in slots for file in slot.files}
        return any((n.major, n.minor) in listed for device in devices for n in device.nodes)

    def devices(self, name: str, indexes: Iterable[int]) -> list[Device]:
        """The devices at these positions, except for the devices that all jobs share."""
        indexes = list(indexes)
        slots = self.slots(name) if indexes else []
        found = []
        for index in indexes:
            given = f"Slurm gave out {name} {index}"
            if index >= len(slots):
                files = f"the files in {self._conf.directory}"
                source = "slurmd -G" if self._slurmd_order else files
                raise ConfigError(
                    f"{given}, but by {source} node {self._conf.node} has only {len(slots)}; "
                    "if its GRES have changed, restart slurmd"
                )
            try:
                found += self.at(slots[index], name)
            except NodeFaultError as error:
                raise DeviceFaultError(f"{given}, but {error}") from None
        return found

    def slots(self, name: str) -> list[Slot]:
        listed = self._listed.get(name, [])
        if self._slurmd_order is not None:
            slots = self._slurmd_order.get(name, [])
        elif self._counts is None:
            # A dynamic node's Gres= is on slurmd's command line, which this class does not read.
            if len({slot.type for slot in listed}) > 1:
                raise ConfigError(
                    f"cannot tell the order of the {name} types, since node {self._conf.node} "
                    "has no line in slurm.conf; add one"
                )
            slots = listed
        else:
            slots = []
            for kind, count in self._counts.get(name, {}).items():
                matching = [slot for slot in listed if kind in (None, slot.type)][:count]
                slots += [slot._replace(type=kind) for slot in matching]
                slots += [Slot(kind, ())] * (count - len(matching))
        if name == GPU and self._autodetect != "off":
            return autodetect.order(self._autodetect, slots, self._inventory, self._release)
        if not all(slot.files for slot in slots):
            raise ConfigError(f"gres.conf gives no File= for some of the node's {name}; {REMEDY}")
        return slots

    def at(self, slot: Slot, name: str = "") -> list[Device]:
        """The devices behind a slot's files. `name` is the slot's GRES name."""
        inventory = self._inventory
        sharers = []
        for file in slot.files:
            number = self._number(file)
            if number is None:
                raise NodeFaultError(f"{file} is gone, or is no character device")
            owners = [d for d in inventory.devices if number in _numbers(d.nodes)]
            # A lost card's recorded numbers may since have been given to a working card.
            sharers.append([device for device in owners if device.working] or owners)
        # A partition's files include its card's file. The card's file alone means all partitions.
        chosen = [owners[0] for owners in sharers if len(owners) == 1]
        for owners in sharers:
            if not any(device in chosen for device in owners):
                chosen += owners
        if not chosen:
            self._require_non_accelerators(slot)
            if name == GPU:
                self._reject_if_no_gpu(slot)
        return [device for device in dict.fromkeys(chosen) if device.exclusive]

    def _require_non_accelerators(self, slot: Slot) -> None:
        for file in slot.files:
            number = self._number(file)
            withheld = number and number[0] in self._inventory.withheld
            if withheld and number not in _numbers(self._inventory.non_accelerators()):
                raise NodeFaultError(f"no working device is behind {file}; see `cgdev list`")

    def _reject_if_no_gpu(self, slot: Slot) -> None:
        """Reject control files and consoles. Any other file may be a GPU unknown to cgdev."""
        inventory = self._inventory
        shared = [node for nodes in inventory.control_files.values() for node in nodes]
        no_gpus = _numbers([*shared, *inventory.consoles()])
        if all(self._number(file) in no_gpus for file in slot.files):
            raise NodeFaultError(f"{some(slot.files)} is no GPU that a job can compute on")

    def _is_ours(self, name: str) -> bool:
        inventory = self._inventory
        slots = self._listed.get(name, [])
        if not slots:
            leasable = (device for device in inventory.devices if device.exclusive)
            return any(inventory.providers[device.family].prefix == name for device in leasable)
        try:
            return any(self.at(slot) for slot in slots)
        except NodeFaultError:
            return True

    def _number(self, file: str) -> tuple[int, int] | None:
        root = self._inventory.root
        # Below a sysroot, gres.conf may name a device file with the sysroot's path or without it.
        for path in dict.fromkeys((root.path(file) if root else file, file)):
            try:
                status = os.stat(path)
            except OSError:
                continue
            if stat.S_ISCHR(status.st_mode):
                return os.major(status.st_rdev), os.minor(status.st_rdev)
            if stat.S_ISBLK(status.st_mode):
                return 0, 0  # No character device is 0:0, and cgdev leases no block device.
        return None


def _numbers(nodes: Iterable[DeviceNode]) -> set[tuple[int, int]]:
    return {(node.major, node.minor) for node in nodes}


def _slots(line: Line) -> list[Slot]:
    kind = line.values.get("type", "").lower() or None
    if "multiplefiles" in line.values:
        return [Slot(kind, tuple(line.expand("multiplefiles")))]
    key = "file" if "file" in line.values else "files"
    return [Slot(kind, (file,)) for file in line.expand(key)] if key in line.values else []


def _counts(line: Line) -> dict[str, dict[str | None, int]]:
    """A node's Gres=, as the count of each type of each name."""
    counts: dict[str, dict[str | None, int]] = {}
    for entry in re.sub(r"\([^)]*\)", "", line.values.get("gres", "")).lower().split(","):
        name, *fields = entry.strip().replace(":no_consume", "").split(":")
        count = 1
        if fields and fields[-1][:1].isdigit():
            found = re.fullmatch(r"([0-9]+)([kmgtp]i?b?)?", fields.pop())
            if not found:
                continue  # slurmd skips such an entry too, and logs it.
            # A suffix is for GRES such as bandwidth, which have no files, so a rough count will do.
            count = min(int(found[1]) << 10 * bool(found[2]), 1 << 16)
        if name and count:
            types = counts.setdefault(name, {})
            kind = fields[0] if fields else None
            types[kind] = types.get(kind, 0) + count
    # Slurm ignores an untyped count if the same name has typed counts.
    return {
        name: {kind: count for kind, count in types.items() if kind} or types
        for name, types in counts.items()
    }
