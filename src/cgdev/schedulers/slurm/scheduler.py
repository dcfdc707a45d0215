"""Slurm, as the rest of cgdev sees it."""

from __future__ import annotations

from cgdev.context import Context
from cgdev.schedulers.interface import Installation, Report, Scheduler


class Slurm(Scheduler):
    daemon = "slurmd"

    def hook(self, context: Context, words: list[str]) -> int:
        # A task needs the providers and no lifecycle, and a step the reverse.
        if len(words) == 2 and words[0] == "task":
            from cgdev.schedulers.slurm import tasks

            tasks.answer(words[1])
            return 0
        from cgdev.schedulers.slurm import hook

        hook.run(context, words)
        return 0

    def installation(self, command: list[str], directory: str | None) -> Installation:
        from cgdev.schedulers.slurm import setup

        return setup.plan(command, directory)

    def inspect(self, context: Context, pid: int) -> Report:
        from cgdev.schedulers.slurm import checks

        return checks.inspect(context, pid)

    def drain(self, node: str, reason: str | None) -> bool:
        from cgdev.schedulers.slurm.drain import drain

        return drain(node, reason)
