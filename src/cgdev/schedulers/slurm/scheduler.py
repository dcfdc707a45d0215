"""Slurm, as the rest of cgdev sees it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from cgdev.context import Context
from cgdev.model.devices import Device
from cgdev.schedulers.interface import Installation, Report, Scheduler

if TYPE_CHECKING:
    from cgdev.model.findings import Finding


class Slurm(Scheduler):
    daemon = "slurmd"
    requests = {"gpu": "--gres=gpu:1", "npu": "--gres=npu:1"}

    def hook(self, context: Context, words: list[str]) -> int:
        # A task that has to ask needs no lifecycle.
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

    def drain_devices(
        self, context: Context, node: str, wanted: Mapping[Device, str]
    ) -> set[str] | None:
        from cgdev.schedulers.slurm.drain import drain_devices

        return drain_devices(context, node, wanted)

    def resume(self, context: Context) -> list[Finding]:
        from cgdev.schedulers.slurm import recovery

        return recovery.resume(context)

    def has_process(self, pid: int) -> bool:
        from cgdev.schedulers.slurm.job import is_in_a_step

        return is_in_a_step(pid)
