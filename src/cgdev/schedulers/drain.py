"""Drains the node while a device is faulty, and undoes that drain and no other.

A drain of cgdev's is known by its reason. Whoever gives it another reason has taken it over.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from cgdev.context import Context
from cgdev.errors import NodeFaultError
from cgdev.system import programs

OURS = "cgdev: "
# What stood in a PBS node's note before is kept behind this.
BEFORE = " | "
# OpenPBS's pbsnodes cuts a longer comment short.
LONGEST_COMMENT = 79
SECONDS = 30
PATH = f"{programs.PATH}:/opt/slurm/bin:/opt/torque/bin:/opt/pbs/bin"


def tell(context: Context, reason: str | None) -> str | None:
    """Drain for a reason, or for None resume. Returns what was done, if anything."""
    # This file spares the scheduler a question from every node at every pass. It records the
    # absence of a drain, so that no kill, full disk or lost state leaves one forgotten.
    undrained = Path(context.run_directory, "undrained")
    if reason is None and undrained.exists():
        return None
    undrained.unlink(missing_ok=True)
    name = context.config.reset_node_name or os.uname().nodename.partition(".")[0]
    scheduler = context.config.reset_drain
    wanted = None if reason is None else OURS + reason
    changed = _slurm(name, wanted) if scheduler == "slurm" else _pbs(name, wanted, scheduler)
    if reason is not None:
        return f"drained the node {name}: {reason}" if changed else None
    with suppress(OSError):  # Then the next pass asks again.
        undrained.touch()
    return f"resumed the node {name}" if changed else None


def _slurm(name: str, wanted: str | None) -> bool:
    shown = _run("scontrol", "show", "node", name)
    flags = re.split(r"\W+", _field(shown, r"State=(\S+)"))
    # Slurm appends causes of its own, such as " : Not responding".
    reason, *added = _field(shown, r"Reason=(.*?)(?: \[\S+@.*\])?$").split(" : ")
    is_ours = "DRAIN" in flags and reason.startswith(OURS)
    if wanted is None and is_ours:
        # scontrol reboot ASAP leaves our reason, and counts on the drain.
        if "REBOOT_REQUESTED" in flags:
            raise NodeFaultError("it is to be rebooted")
        # Unlike resume, this leaves a node down that has gone down meanwhile.
        _run("scontrol", "update", f"nodename={name}", "state=undrain")
    elif wanted and wanted != reason and (is_ours or not {"DRAIN", "DOWN", "FAIL"} & set(flags)):
        new = " : ".join([wanted, *added])
        _run("scontrol", "update", f"nodename={name}", "state=drain", f"reason={new}")
    else:
        return False
    return True


def _pbs(name: str, wanted: str | None, scheduler: str | None) -> bool:
    is_torque = scheduler == "torque"
    key, flag, clear = ("note", "-N", "-c") if is_torque else ("comment", "-C", "-r")

    def look() -> tuple[bool, str]:
        # For a host whose vnodes differ, OpenPBS shows the state "<various>".
        shown = _run("pbsnodes", *([] if is_torque else ["-v"]), name)
        return "offline" in _field(shown, r"state = (\S+)").split(","), _field(
            shown, f"{key} = (.*)"
        )

    is_offline, note = look()
    is_ours = note.startswith(OURS)
    earlier = note.partition(BEFORE)[2] if is_ours else note
    if wanted and not is_torque:
        # The server takes its own comment away by itself, but would keep our copy for good.
        earlier = "" if earlier.startswith("node down") else earlier
        room = LONGEST_COMMENT - (len(BEFORE + earlier) if earlier else 0)
        wanted = wanted[: max(room, len(OURS) + 1)].rstrip()
    new = BEFORE.join(filter(None, (wanted, earlier)))
    new = new if is_torque else new[:LONGEST_COMMENT].rstrip()
    if wanted is None and is_ours:
        _run("pbsnodes", clear, flag, new, name)
    elif wanted and (not is_offline or (is_ours and new != note)):
        _run("pbsnodes", "-o", flag, new, name)
    else:
        return False
    # Torque's pbsnodes exits with 0 even where the server has refused.
    if is_torque and look()[0] != bool(wanted):
        raise NodeFaultError("the server refused; is root on this node one of its operators?")
    return True


def _field(shown: str, pattern: str) -> str:
    found = re.search(rf"(?m)^\s+{pattern}", shown)
    return found[1].strip() if found else ""


def _run(name: str, *arguments: str) -> str:
    program = programs.find(name, f"{os.environ.get('PATH', '')}:{PATH}")
    if program is None:
        raise NodeFaultError(f"{name} is not in PATH")
    return programs.output([program, *arguments], SECONDS, env=os.environ)
