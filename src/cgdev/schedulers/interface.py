"""What a scheduler must provide, and the one list of them."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, Union

from cgdev.context import Context
from cgdev.errors import BadInputError, NodeFaultError
from cgdev.model.devices import Device
from cgdev.state.lease import Lease

if TYPE_CHECKING:
    from cgdev.model.findings import Finding

# By name, so that one scheduler's hook imports no other's code.
SCHEDULERS = {
    "torque": "cgdev.schedulers.torque.scheduler:Torque",
    "openpbs": "cgdev.schedulers.openpbs.scheduler:OpenPbs",
    "slurm": "cgdev.schedulers.slurm.scheduler:Slurm",
}
# A daemon's harmful settings, and the leases of the jobs that it no longer has.
Report = Iterator[Union["Finding", Lease]]


class File(NamedTuple):
    name: str
    # What `cgdev setup` prints.
    text: str
    mode: int = 0o644
    # For a file that is compiled from `text`.
    build: Callable[[], bytes] | None = None
    # What to do where the site has a file of this name.
    if_taken: str = "move it away first"


class Installation(NamedTuple):
    # In an order in which each works once it is there. They are removed in reverse.
    files: list[File]
    # The configuration lines, and whatever else is left to the administrator.
    instructions: str
    # Those of the files that are systemd's units, which are turned on. The timer comes last.
    units: tuple[str, ...] = ()


class Scheduler:
    """Only `hook` is needed. It is all that a job's start uses, so the others import late."""

    # The name of its process on a compute node.
    daemon = ""
    # How a job asks for one accelerator, by its kind.
    requests: Mapping[str, str] = {}

    def hook(self, context: Context, words: list[str]) -> int:
        """Carry out `cgdev hook NAME WORD...` through `lifecycle.BatchJob`. Returns the status."""
        raise NotImplementedError

    def installation(self, command: list[str], directory: str | None) -> Installation:
        """The files with which `cgdev setup` has the scheduler run `command`."""
        raise BadInputError("cgdev has no files to install for this scheduler")

    def inspect(self, context: Context, pid: int) -> Report:
        """For `cgdev check`: look at the daemon that has this pid."""
        return iter(())

    def drain(self, node: str, reason: str | None) -> bool:
        """Drain the node, or for None undo cgdev's own drain. True if anything changed."""
        raise NodeFaultError("cgdev cannot drain a node of this scheduler")

    def drain_devices(
        self, context: Context, node: str, wanted: Mapping[Device, str]
    ) -> set[str] | None:
        """Drain these, each for its reason, and undo cgdev's own drain of any other device.

        Returns the names of those that are drained, or None if it can drain only whole nodes.
        A device that the scheduler refuses to resume is among them, by its UUID.
        """
        return None

    def resume(self, context: Context) -> list[Finding]:
        """Undo what a failed start has led to, if its cause is gone."""
        return []

    def has_process(self, pid: int) -> bool:
        """Does the kernel show this process to be in one of its jobs?"""
        return False


def load(name: str) -> Scheduler:
    module, _, kind = SCHEDULERS[name].partition(":")
    scheduler: Scheduler = getattr(importlib.import_module(module), kind)()
    return scheduler


def request_syntax(name: str | None) -> Mapping[str, str]:
    """For a lease's scheduler. With none, it is that of `cgdev run`."""
    if name is None:
        return {"gpu": "--gpus 1", "npu": "--npus 1"}
    return load(name).requests if name in SCHEDULERS else {}
