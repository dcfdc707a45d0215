"""What a scheduler must provide, and the one list of them."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cgdev.context import Context
from cgdev.errors import BadInputError, NodeFaultError
from cgdev.state.lease import Lease

if TYPE_CHECKING:
    import psutil

    from cgdev.model.findings import Finding
    from cgdev.schedulers.installation import Installation

# By name, so that one scheduler's hook imports no other's code.
SCHEDULERS = {
    "torque": "cgdev.schedulers.torque.scheduler:Torque",
    "openpbs": "cgdev.schedulers.openpbs.scheduler:OpenPbs",
    "slurm": "cgdev.schedulers.slurm.scheduler:Slurm",
}


class Scheduler:
    """Only `hook` is needed. It is all that a job's start uses, so the others import late."""

    # The name of its process on a compute node.
    daemon = ""

    def hook(self, context: Context, words: list[str]) -> int:
        """Carry out `cgdev hook NAME WORD...` through `lifecycle.BatchJob`. Returns the status."""
        raise NotImplementedError

    def installation(self, command: list[str], directory: str | None) -> Installation:
        """The files with which `cgdev setup` has the scheduler run `command`."""
        raise BadInputError("cgdev has no files to install for this scheduler")

    def inspect(self, context: Context, daemon: psutil.Process) -> Iterator[Finding | Lease]:
        """For `cgdev check`: the daemon's harmful settings, and the leases of its lost jobs."""
        return iter(())

    def drain(self, node: str, reason: str | None) -> bool:
        """Drain the node, or for None undo cgdev's own drain. True if anything changed."""
        raise NodeFaultError("cgdev cannot drain a node of this scheduler")


def load(name: str) -> Scheduler:
    module, _, kind = SCHEDULERS[name].partition(":")
    scheduler: Scheduler = getattr(importlib.import_module(module), kind)()
    return scheduler
