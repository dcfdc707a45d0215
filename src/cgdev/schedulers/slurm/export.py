"""The inventory as gres.conf lines, with the Gres= value that goes with them."""

from __future__ import annotations

import re

from cgdev.context import Context
from cgdev.errors import BadInputError, printable, warn
from cgdev.hardware import roles
from cgdev.hardware.inventory import Inventory
from cgdev.hardware.sysroot import Sysroot
from cgdev.model.devices import Device, countable
from cgdev.schedulers.slurm.gres import GPU

CPUS = "/sys/devices/system/cpu"
NODES = "/sys/devices/system/node"
SHARED = (
    "# Every job shares these adapters. As GRES, they would be closed to jobs that ask for none.\n"
    "# To lease them, set exclusive = true in [rdma] of cgdev.toml and export again."
)


def gres_conf(context: Context) -> str:
    inventory = context.patient_scan(libraries=True)
    if inventory.root is None:
        raise BadInputError("gres.conf names device files, which a topology file does not have")
    # Slurm numbers type by type, so in this order a line's position is its index.
    groups: dict[str, dict[str, list[Device]]] = {}
    shared, left_out = [], []
    devices = context.with_marks(inventory.devices)
    counted = countable(devices)
    for device in devices:
        provider = inventory.providers[device.family]
        if device not in counted:
            left_out.append(f"# {device.name} is left out: {roles.REASONS[device.role]}")
        elif device.state == "offline" or not (device.working and provider.main_files(device)):
            why = f"is {device.state}: {device.reason}" if device.reason else "has no device file"
            warn(f"{device.name} is left out, as it {why}")
            left_out.append(f"# {device.name} {printable(why)}".rstrip("\\"))
        elif device.exclusive:
            groups.setdefault(provider.prefix, {}).setdefault(_type(device), []).append(device)
        else:
            shared.append(device)

    counts = [f"{n}:{t}:{len(ds)}" for n, types in groups.items() for t, ds in types.items()]
    lines = ["# This node has no device for Slurm to hand out."]
    if counts:
        # Slurm 22.05 adds a custom GRES's indexes to those of a gpu or nic that is named after it.
        names = sorted(groups, key=lambda name: name not in (GPU, "nic"))
        lines = [
            "# In slurm.conf:",
            f"#   GresTypes={','.join(names)}",
            f"#   and on this node's line, Gres={','.join(counts)}",
        ]
    sockets = _sockets(inventory.root)
    for name, types in groups.items():
        devices = [device for group in types.values() for device in group]
        # Slurm needs the same flags on all lines, and with no flag it sets every vendor's variable.
        flags = sorted({inventory.providers[d.family].gres_flags or "" for d in devices} - {""})
        tail = f" Flags={','.join(flags) or 'no_gpu_env'}" if name == GPU else ""
        lines += [f"{_line(inventory, d, sockets)}{tail}  # {d.name}" for d in devices]
    if shared:
        lines += [SHARED, *(f"# {_line(inventory, d, sockets)}  # {d.name}" for d in shared)]
    return "\n".join([*lines, *left_out, ""])


def _line(inventory: Inventory, device: Device, sockets: list[tuple[set[int], int]]) -> str:
    provider = inventory.providers[device.family]
    files = [node.path for node in provider.main_files(device)]
    key = "File" if len(files) == 1 else "MultipleFiles"
    line = f"Name={provider.prefix} Type={_type(device)} {key}={','.join(files)}"
    cores = _cores(device, sockets)
    return f"{line} Cores={cores}" if cores else line


def _type(device: Device) -> str:
    """The model as AutoDetect spells it. Slurm would take a leading digit for the count."""
    name = re.sub(r"[^a-z0-9.+-]+", "_", device.model.lower()).strip("_")
    return name if name[:1].isalpha() else f"model_{name}"


def _cores(device: Device, sockets: list[tuple[set[int], int]]) -> str | None:
    """Slurm counts cores socket by socket, and schedules by whole sockets."""
    near = [i for i, (numa, _) in enumerate(sockets) if numa.intersection(device.numa)]
    if len(near) == len(sockets) or len({cores for _, cores in sockets}) != 1:
        return None
    size = sockets[0][1]
    return ",".join(f"{i * size}-{(i + 1) * size - 1}" if size > 1 else f"{i}" for i in near)


def _sockets(root: Sysroot) -> list[tuple[set[int], int]]:
    """Each socket's NUMA nodes and its number of cores, in the order of their first CPUs."""
    masks = {
        node: int((root.text(f"{NODES}/node{node}/cpumap") or "0").replace(",", ""), 16)
        for node in root.numbered(NODES, "node")
    }
    sockets: dict[str, tuple[set[int], set[str | None]]] = {}
    for cpu in root.numbered(CPUS, "cpu"):
        package = root.text(f"{CPUS}/cpu{cpu}/topology/physical_package_id")
        if package is not None:  # An offline CPU has no package id.
            numa, cores = sockets.setdefault(package, (set(), set()))
            numa.update(node for node, mask in masks.items() if mask >> cpu & 1)
            cores.add(root.text(f"{CPUS}/cpu{cpu}/topology/thread_siblings"))
    return [(numa, len(cores)) for numa, cores in sockets.values()]
