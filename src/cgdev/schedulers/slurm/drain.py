"""Drains a Slurm node, and undoes that drain and no other."""

from __future__ import annotations

import re

from cgdev.errors import NodeFaultError
from cgdev.schedulers.drain import OURS, field, run


def drain(name: str, wanted: str | None) -> bool:
    shown = run("scontrol", "show", "node", name)
    flags = re.split(r"\W+", field(shown, r"State=(\S+)"))
    # Slurm appends causes of its own, such as " : Not responding".
    reason, *added = field(shown, r"Reason=(.*?)(?: \[\S+@.*\])?$").split(" : ")
    is_ours = "DRAIN" in flags and reason.startswith(OURS)
    if wanted is None and is_ours:
        # scontrol reboot ASAP leaves our reason, and counts on the drain.
        if "REBOOT_REQUESTED" in flags:
            raise NodeFaultError("it is to be rebooted")
        # Unlike resume, this leaves a node down that has gone down meanwhile.
        run("scontrol", "update", f"nodename={name}", "state=undrain")
    elif wanted and wanted != reason and (is_ours or not {"DRAIN", "DOWN", "FAIL"} & set(flags)):
        new = " : ".join([wanted, *added])
        run("scontrol", "update", f"nodename={name}", "state=drain", f"reason={new}")
    else:
        return False
    return True
