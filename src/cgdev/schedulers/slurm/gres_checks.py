"""For `cgdev check`: the GRES that slurmd has, against the node's devices."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from cgdev.context import Context
from cgdev.errors import CgdevError, NodeFaultError, some
from cgdev.model.devices import Device, countable
from cgdev.model.findings import Finding, fault, warning
from cgdev.schedulers.slurm import notes, slurmd
from cgdev.schedulers.slurm.conf import Conf
from cgdev.schedulers.slurm.controller import Controller
from cgdev.schedulers.slurm.gres import GPU, NodeGres

CORRECT = "correct gres.conf by cgdev export gres, and restart slurmd"


def compare(context: Context, conf: Conf) -> Iterator[Finding]:
    inventory, release = context.scan(remember=False), Controller(None).release
    gres = NodeGres(conf, inventory, slurmd.last_told(context, conf.node), release)
    if not (gres.is_told or conf.node_line):
        return  # Nothing says which of the lines in Slurm's files are this node's.
    for name in (GPU, *gres.others()):
        for slot in gres.slots(name):
            try:
                if not gres.at(slot, name) and name == GPU:
                    message = notes.about_unknown_gpus(slot.files)
                    yield warning("gres", message, f"describe it in [family], or {CORRECT}")
            except NodeFaultError as error:
                yield fault("gres", f"a job that Slurm gives this {name} fails: {error}", CORRECT)

    # Each slurmd of a host has its share of the devices.
    shares = [NodeGres(conf, inventory, order, release) for order in slurmd.all_told(context)]
    if conf.shares_host and not gres.is_told:
        return
    listed = {device.id for share in (gres, *shares) for device in _listed(share)}
    offered = (d for d in countable(context.with_marks(inventory.devices)) if d.exclusive)
    if left_out := [d.name for d in offered if d.in_service and d.id not in listed]:
        message = f"Slurm's GRES leave out {some(left_out)}, which no job can therefore use"
        yield warning("gres", message, f"{CORRECT}; or add what no job should have to exclude")


def _listed(gres: NodeGres) -> Iterator[Device]:
    for name in (GPU, *gres.others()):
        for slot in gres.slots(name):
            with suppress(CgdevError):  # It has its own finding.
                yield from gres.at(slot, name)
