"""Drains a Slurm node or one of its GPUs, and undoes that drain and no other."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from cgdev.errors import NodeFaultError
from cgdev.model.devices import Device
from cgdev.schedulers.client import field, run
from cgdev.schedulers.drain import OURS, is_meant
from cgdev.schedulers.slurm import hostlist

# The first release that can drain one device.
DRAINS_DEVICES = (26, 11)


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


def drain_devices(name: str, wanted: Mapping[Device, str]) -> set[str] | None:
    """As `Scheduler.drain_devices`. A GPU's reason starts with its name, by which it is known."""
    version = re.search(r"(\d+)\.(\d+)", run("scontrol", "--version"))
    if not version or tuple(map(int, version.groups())) < DRAINS_DEVICES:
        return None
    reasons = {device.name: f"{OURS}{device.name} {why}" for device, why in wanted.items()}
    before, done = _drained(name), set()
    for index, reason in before.items():
        if reason.startswith(OURS) and reason.split()[1] not in reasons:
            _update(name, f"Index={index}", "Action=Resume")
    for device in (device for device in wanted if device.kind == "gpu" and device.uuid):
        try:
            if reasons[device.name] not in before.values():
                _update(
                    name, f"Uuid={device.uuid}", "Action=Drain", f"Reason={reasons[device.name]}"
                )
            done.add(device.name)
        except NodeFaultError:
            continue  # Slurm has no UUID for it, so only the node can be drained.
    # Slurm shows no UUID beside an index, so only now is it known whose drain was there before.
    for index, reason in _drained(name).items() if done else ():
        if not before.get(index, OURS).startswith(OURS) and reason != before[index]:
            _update(name, f"Index={index}", "Action=Drain", f"Reason={before[index]}")
    return done


def _update(name: str, *words: str) -> None:
    run("scontrol", "update", "TresName=gres/gpu", f"NodeName={name}", *words)


def _drained(name: str) -> dict[int, str]:
    """The reason of each GPU that is drained, by its index."""
    listed = field(run("scontrol", "show", "node", name), r"DrainedTRES=(.*)$")
    entries = re.findall(r"gres/gpu\S*?\(IDX:([\d,-]+)\)\((.*?)\)(?=,gres/|$)", listed)
    return {index: reason for indexes, reason in entries for index in hostlist.numbers(indexes)}
