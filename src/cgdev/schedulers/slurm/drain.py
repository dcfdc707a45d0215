"""Drains a Slurm node or one of its GPUs, and undoes that drain and no other."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from cgdev.context import Context
from cgdev.errors import NodeFaultError, warn
from cgdev.model.devices import Device
from cgdev.schedulers.client import field, run
from cgdev.schedulers.drain import OURS, is_meant
from cgdev.schedulers.slurm import hostlist, slurmd
from cgdev.schedulers.slurm.conf import release_in

# The first release that can drain one device.
DRAINS_DEVICES = (26, 11)
# One entry of DrainedTRES, such as gres/gpu(IDX:3)(fan) or mem(CNT:4096)(bad DIMM).
TRES = r"([\w/:.+-]+)\((IDX|CNT):([\w,-]+)\)"
# Slurm's own reason for the index that an absent GPU has left empty.
NOT_FOUND = "gres/gpu:not_found"


def drain(
    name: str, wanted: str | None, only: Sequence[str] = (), env: Mapping[str, str] | None = None
) -> bool:
    shown = run("scontrol", "show", "node", name, env=env)
    flags = re.split(r"\W+", field(shown, r"State=(\S+)"))
    # Slurm appends causes of its own, such as " : Not responding".
    reason, *added = field(shown, r"Reason=(.*?)(?: \[\S+@.*\])?$").split(" : ")
    is_ours = "DRAIN" in flags and reason.startswith(OURS)
    if wanted is None and is_ours and is_meant(reason, only):
        # scontrol reboot ASAP leaves our reason, and counts on the drain.
        if "REBOOT_REQUESTED" in flags:
            raise NodeFaultError("it is to be rebooted")
        # Unlike resume, this leaves a node down that has gone down meanwhile, and a GPU drained.
        run("scontrol", "update", f"nodename={name}", "state=undrain", env=env)
    elif wanted and wanted != reason and (is_ours or not {"DRAIN", "DOWN", "FAIL"} & set(flags)):
        new = " : ".join([wanted, *added])
        run("scontrol", "update", f"nodename={name}", "state=drain", f"reason={new}", env=env)
    else:
        return False
    return True


def drain_devices(context: Context, name: str, wanted: Mapping[Device, str]) -> set[str]:
    """As `Scheduler.drain_devices`. A card that gres.conf leaves out needs no drain."""
    offered = {card: why for card, why in wanted.items() if slurmd.may_hand_out(context, card)}
    left_out = {card.name for card in wanted if card not in offered}
    if release_in(run("scontrol", "--version")) < DRAINS_DEVICES:
        return left_out
    return left_out | _drain_gpus(context, name, offered)


def _drain_gpus(context: Context, name: str, wanted: Mapping[Device, str]) -> set[str]:
    gpus = {device.uuid: device for device in wanted if device.kind == "gpu" and device.uuid}
    before, done = _drained(name), set()
    empty_indexes = [index for index, reason in before.items() if reason == NOT_FOUND]
    for uuid, gpu in gpus.items():
        # Slurm shows no UUID beside an index, and a name can pass to another card.
        reason = f"{OURS}{gpu.name} {wanted[gpu]} {uuid}"
        try:
            if reason not in before.values():
                _update(name, f"Uuid={uuid}", "Action=Drain", f"Reason={reason}")
        except NodeFaultError:
            # Slurm has no UUID for the GPU, or has lost the GPU and drained its index.
            if not any(earlier.endswith(uuid) for earlier in before.values()):
                if gpu.working or not empty_indexes:
                    continue
                empty_indexes.pop()
        done.add(gpu.name)
    for index, reason in (_drained(name) if done else before).items():
        # Only now is it known whose drain was at this GPU's index before.
        if not before.get(index, OURS).startswith(OURS) and reason != before[index]:
            _update(name, f"Index={index}", "Action=Drain", f"Reason={before[index]}")
        elif reason.startswith(OURS) and reason.split()[-1] not in gpus:
            try:
                _update(name, f"Index={index}", "Action=Resume")
            except NodeFaultError as error:
                done.add(uuid := reason.split()[-1])
                # Slurm refuses to resume the empty index of a card that is gone, as it should.
                if any(card.uuid == uuid for card in context.recorded()):
                    warn(f"cannot resume GPU {index}; the next health check tries again: {error}")
    return done


def _update(name: str, *words: str) -> None:
    run("scontrol", "update", "TresName=gres/gpu", f"NodeName={name}", *words)


def _drained(name: str) -> dict[int, str]:
    """The reason of each GPU that is drained, by its index."""
    listed = field(run("scontrol", "show", "node", name), r"DrainedTRES=(.*)$")
    entries = re.findall(rf"{TRES}\((.*?)\)(?=,{TRES}\(|$)", listed)
    return {
        index: reason
        for tres, unit, indexes, reason, *_ in entries
        if tres.partition(":")[0] == "gres/gpu" and unit == "IDX"
        for index in hostlist.numbers(indexes)
    }
