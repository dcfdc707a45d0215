"""Drains the node while a device is faulty, and undoes that drain and no other.

A drain of cgdev's is known by its reason. Whoever gives it another reason has taken it over.
"""

from __future__ import annotations

import os
import re
import shutil

from cgdev import programs
from cgdev.errors import NodeFaultError
from cgdev.site import Site

OURS = "cgdev: "
# What stood in a PBS node's note before is kept behind this.
BEFORE = " | "
SECONDS = 30
PATH = f"{programs.PATH}:/opt/slurm/bin:/opt/torque/bin:/opt/pbs/bin"


def tell(site: Site, reason: str | None) -> str | None:
    """Drain for a reason, or for None resume. Returns what was done, if anything."""
    name = site.config.reset_node_name or os.uname().nodename.partition(".")[0]
    scheduler = site.config.reset_drain
    wanted = None if reason is None else OURS + reason
    changed = _slurm(name, wanted) if scheduler == "slurm" else _pbs(name, wanted, scheduler)
    if not changed:
        return None
    return f"resumed the node {name}" if reason is None else f"drained the node {name}: {reason}"


def _slurm(name: str, wanted: str | None) -> bool:
    shown = _run("scontrol", "show", "node", name)
    flags = re.split(r"\W+", _field(shown, r"State=(\S+)"))
    reason = _field(shown, r"Reason=(.*?)(?: \[\S+@\S+\])?$")
    is_ours = "DRAIN" in flags and reason.startswith(OURS)
    if wanted is None and is_ours:
        # Unlike resume, this leaves a node down that has gone down meanwhile.
        _run("scontrol", "update", f"nodename={name}", "state=undrain")
    elif wanted and wanted != reason and (is_ours or not {"DRAIN", "DOWN", "FAIL"} & set(flags)):
        _run("scontrol", "update", f"nodename={name}", "state=drain", f"reason={wanted}")
    else:
        return False
    return True


def _pbs(name: str, wanted: str | None, scheduler: str | None) -> bool:
    key, flag, clear = ("note", "-N", "-c") if scheduler == "torque" else ("comment", "-C", "-r")
    shown = _run("pbsnodes", name)
    is_offline = "offline" in _field(shown, r"state = (\S+)").split(",")
    note = _field(shown, rf"{key} = (.*)")
    is_ours = note.startswith(OURS)
    earlier = note.partition(BEFORE)[2] if is_ours else note
    new = BEFORE.join(filter(None, (wanted, earlier)))
    if wanted is None and is_ours:
        _run("pbsnodes", clear, flag, new, name)
    elif wanted and (not is_offline or (is_ours and new != note)):
        _run("pbsnodes", "-o", flag, new, name)
    else:
        return False
    return True


def _field(shown: str, pattern: str) -> str:
    found = re.search(rf"(?m)^\s+{pattern}", shown)
    return found[1].strip() if found else ""


def _run(name: str, *arguments: str) -> str:
    program = shutil.which(name) or shutil.which(name, path=PATH)
    if program is None:
        raise NodeFaultError(f"{name} is not in PATH")
    return os.fsdecode(programs.run([program, *arguments], SECONDS, env=os.environ))
