"""Slurm, as the rest of cgdev sees it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from cgdev.context import Context
from cgdev.schedulers.interface import Scheduler
from cgdev.schedulers.slurm import tasks
from cgdev.state.lease import Lease

if TYPE_CHECKING:
    import psutil

    from cgdev.model.findings import Finding
    from cgdev.schedulers.installation import Installation


class Slurm(Scheduler):
    daemon = "slurmd"

    def hook(self, context: Context, words: list[str]) -> int:
        if len(words) == 2 and words[0] == "task":
            tasks.answer(words[1])
            return 0
        # Not for a task, of which a step may start hundreds.
        from cgdev.schedulers.slurm import hook

        hook.run(context, words)
        return 0

    def installation(self, command: list[str], directory: str | None) -> Installation:
        from cgdev.schedulers.slurm import setup

        return setup.plan(command, directory)

    def inspect(self, context: Context, daemon: psutil.Process) -> Iterator[Finding | Lease]:
        from cgdev.schedulers.slurm import checks

        return checks.inspect(context, daemon)

    def drain(self, node: str, reason: str | None) -> bool:
        from cgdev.schedulers.slurm.drain import drain

        return drain(node, reason)
