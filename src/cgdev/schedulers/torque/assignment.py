"""Turns what Torque assigned, and what the user asked for, into a request."""

from __future__ import annotations

import os
from collections.abc import Iterable

from cgdev.config import Config
from cgdev.errors import BadInputError, NodeFaultError, failing_as
from cgdev.hardware.inventory import Inventory
from cgdev.model.devices import Device, Request
from cgdev.schedulers.torque import qstat
from cgdev.state.lease import Lease
from cgdev.system.files import read_text

COUNTED = {"npu": "npus", "npus": "npus", "nic": "nics", "nics": "nics", "rdma": "nics"}


def own_request(gres: str, config: Config) -> Request:
    """Read a value like "npu:2+rdma". Torque checks none of it, and other names are the site's."""
    counts = {"npus": 0, "nics": 0}
    rdma = False
    for item in gres.replace("%", "+").replace(",", "+").split("+"):
        name, colon, number = item.strip().lower().replace("=", ":").partition(":")
        if name not in COUNTED:
            continue
        if colon and not (number.isascii() and number.isdecimal() and len(number) < 7):
            raise BadInputError(f"gres={item[:40]} has no valid count; write it like {name}:2")
        count = int(number) if colon else 1
        if name == "rdma" and count:
            rdma = True
            if not (colon or config.rdma_exclusive):
                continue  # Every job can open the adapters.
        counts[COUNTED[name]] += count
    for field, noun, cap in (
        ("npus", "NPUs", config.torque_max_npus),
        ("nics", "RDMA adapters", config.torque_max_nics),
    ):
        if cap is not None and counts[field] > cap:
            raise BadInputError(
                f"this site allows a job at most {cap} {noun} on a node, not {counts[field]}"
            )
    return Request(npus=counts["npus"], nics=counts["nics"], rdma=rdma)


def on_first_node(mom_priv: str, job: str) -> list[int]:
    """Torque's numbers for the job's GPUs here. With no GPU assigned there is no GPU file."""
    nodefile = os.environ.get("PBS_NODEFILE") or f"{os.path.dirname(mom_priv)}/aux/{job}"
    host = os.environ.get("PBS_MSHOST")
    with failing_as("cannot read the job's GPUs", with_path=True):
        if not os.path.lexists(f"{nodefile}gpu"):
            return []
        gpus = read_text(f"{nodefile}gpu").split()
        hosts = read_text(nodefile).split() if os.path.exists(nodefile) else []
    if not host:
        raise NodeFaultError("PBS_MSHOST is not set, so this node's GPUs cannot be told")
    # The node file starts with this node, however it spells it.
    return numbers_on(host, gpus, set(hosts) - set(hosts[:1]))


def on_sister(job: str, node_number: int, inventory: Inventory, config: Config) -> list[int]:
    # Spare the server a question from each node of every CPU job. A -L request does not show here.
    nodes = os.environ.get("PBS_RESOURCE_NODES")
    if not ("gpus" in nodes if nodes else _numbered_gpus(inventory)):
        return []
    placement = qstat.ask(config.torque_qstat, job)
    # A node's name in Torque need not be its host name, so that is the last resort.
    names = placement.hosts[1:]
    if placement.numbered:
        names = names[node_number - 1 : node_number]
    elif len(names) > 1:
        names = _spellings(os.uname().nodename, names)
    if len(names) != 1:
        raise NodeFaultError(f"cannot tell which of the job's {len(placement.hosts)} nodes this is")
    return numbers_on(names[0], placement.gpus, placement.hosts)


def numbers_on(host: str, gpus: Iterable[str], others: Iterable[str]) -> list[int]:
    """Pick one node's numbers from entries like "rack-gpu1-gpu0". `others` are not that node."""
    numbers: dict[str, set[int]] = {}
    for entry in gpus:
        name, _, number = entry.rpartition("-gpu")
        if not (name and number.isascii() and number.isdecimal()):
            raise NodeFaultError(f"Torque assigned {entry[:80]!r}, which is not NODE-gpuNUMBER")
        numbers.setdefault(name, set()).add(int(number))
    names = _spellings(host, numbers.keys() - (set(others) - {host}))
    if len(names) > 1:
        raise NodeFaultError(f"{' and '.join(sorted(names))} could each be this node, {host}")
    return sorted(numbers[names[0]]) if names else []


def _spellings(host: str, names: Iterable[str]) -> list[str]:
    """The name itself, or else those that differ from it only by having or lacking a domain."""
    host = host.lower()
    lowered = {name: name.lower() for name in names}
    return [name for name, low in lowered.items() if low == host] or [
        name
        for name, low in lowered.items()
        if low.startswith(f"{host}.") or host.startswith(f"{low}.")
    ]


def gpu_ids(numbers: list[int], inventory: Inventory, config: Config) -> tuple[str, ...]:
    """The devices behind Torque's numbers. A partitioned card stands for all of its parts."""
    by_minor = config.torque_gpu_numbering == "minor"
    known: dict[int | None, list[Device]] = {}
    for gpu in _numbered_gpus(inventory):
        minor = gpu.nodes[0].minor if gpu.nodes else None
        known.setdefault(minor if by_minor else gpu.vendor_index, []).append(gpu)
    ids = []
    for number in numbers:
        if number not in known:
            present = ", ".join(map(str, sorted(n for n in known if n is not None))) or "none"
            raise NodeFaultError(
                f"Torque assigned GPU {number}, but no GPU here has that "
                f"{'minor' if by_minor else 'vendor index'} (found: {present}); "
                "check the node's gpus count, and gpu_numbering in [torque]"
            )
        # A lost card keeps its recorded number, which the driver may have given to another.
        ids += [gpu.id for gpu in [g for g in known[number] if g.working] or known[number]]
    return tuple(ids)


def _numbered_gpus(inventory: Inventory) -> list[Device]:
    """Torque has one row of numbers, and each family counts from 0. So it counts one family."""

    def rank(gpu: Device) -> tuple[bool, bool, bool, int]:
        is_left_out = not (gpu.working or gpu.has_worked)
        is_configured = inventory.providers[gpu.family].is_configured
        position = [*inventory.providers].index(gpu.family)
        return gpu.role == "integrated", is_left_out, is_configured, position

    gpus = [device for device in inventory.devices if device.kind == "gpu"]
    if not gpus:
        return []
    first = min(gpus, key=rank)
    gpus = [gpu for gpu in gpus if gpu.family == first.family]
    if first.role == "integrated":
        return gpus
    # Torque's row has no gap where the vendor's tool counts a GPU inside the CPU.
    inside = [gpu for gpu in gpus if gpu.role == "integrated"]
    gaps = [gpu.vendor_index for gpu in inside if gpu.vendor_index is not None]

    def without_gaps(index: int | None) -> int | None:
        return None if index is None else index - sum(gap < index for gap in gaps)

    return [g._replace(vendor_index=without_gaps(g.vendor_index)) for g in gpus if g not in inside]


def require_same_indexes(ids: tuple[str, ...], inventory: Inventory, others: list[Lease]) -> None:
    """Indexes shift when a card is lost or split. Two numbers for one GPU are not a share."""
    now = {device.id: device.vendor_index for device in inventory.devices if device.id in ids}
    for lease in others:
        for held in lease.devices:
            if now.get(held.id, held.vendor_index) != held.vendor_index:
                raise NodeFaultError(
                    f"{held.name} is now GPU {now[held.id]}, but job {lease.job} got it as GPU "
                    f"{held.vendor_index}; the node's GPUs have changed, so let that job end"
                )
