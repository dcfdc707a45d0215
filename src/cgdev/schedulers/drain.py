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
from cgdev.schedulers import interface
from cgdev.system import programs

OURS = "cgdev: "
SECONDS = 30
PATH = f"{programs.PATH}:/opt/slurm/bin:/opt/torque/bin:/opt/pbs/bin"


def tell(context: Context, reason: str | None) -> str | None:
    """Drain for a reason, or for None resume. Returns what was done, if anything."""
    # This file spares the scheduler a question from every node each time. It records the
    # absence of a drain, so that no kill, full disk or lost state leaves one forgotten.
    undrained = Path(context.run_directory, "undrained")
    if reason is None and undrained.exists():
        return None
    undrained.unlink(missing_ok=True)
    name = context.config.reset_node_name or os.uname().nodename.partition(".")[0]
    wanted = None if reason is None else OURS + reason
    changed = interface.load(str(context.config.reset_drain)).drain(name, wanted)
    if reason is not None:
        return f"drained the node {name}: {reason}" if changed else None
    with suppress(OSError):  # Then the next health check asks again.
        undrained.touch()
    return f"resumed the node {name}" if changed else None


def field(shown: str, pattern: str) -> str:
    found = re.search(rf"(?m)^\s+{pattern}", shown)
    return found[1].strip() if found else ""


def run(name: str, *arguments: str) -> str:
    program = programs.find(name, f"{os.environ.get('PATH', '')}:{PATH}")
    if program is None:
        raise NodeFaultError(f"{name} is not in PATH")
    return programs.output([program, *arguments], SECONDS, env=os.environ)
