"""Torque, as the rest of cgdev sees it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

from cgdev.context import Context
from cgdev.errors import BadInputError
from cgdev.model.devices import Device
from cgdev.schedulers.interface import Installation, Report, Scheduler
from cgdev.schedulers.torque import MOM_PRIV, scripts, tasks
from cgdev.system.syslog import LoggedWarning

if TYPE_CHECKING:
    from cgdev.model.findings import Finding


class Torque(Scheduler):
    daemon = "pbs_mom"
    requests = {"gpu": "-l nodes=1:gpus=1", "npu": "-l nodes=1,gres=npu:1"}

    def hook(self, context: Context, words: list[str]) -> int:
        # A prologue's standard error is the job's, and not a log.
        warnings.simplefilter("ignore", LoggedWarning)
        if words[:1] == ["script"] and len(words) > 2 and words[2].isdecimal():
            scripts.run(context, words[1], int(words[2]), words[3:])
            return 0
        if words[:1] == ["serve"] and len(words) <= 2:
            from cgdev.schedulers.torque import service

            return service.serve(context, words[1] if words[1:] else MOM_PRIV)
        if words == ["exempt"]:
            return 0 if tasks.is_exempt(context) else 1
        raise BadInputError(
            "hook torque takes `serve [MOM_PRIV]`; its other words come from the scripts that "
            "`cgdev setup torque` installs"
        )

    def installation(self, command: list[str], directory: str | None) -> Installation:
        from cgdev.schedulers.torque import setup

        return setup.plan(command, directory)

    def inspect(self, context: Context, pid: int) -> Report:
        from cgdev.schedulers.torque import checks

        return checks.inspect(context, pid)

    def drain(self, node: str, reason: str | None) -> bool:
        from cgdev.schedulers import pbsnodes

        return pbsnodes.drain_torque(node, reason)

    def drain_devices(
        self, context: Context, node: str, wanted: Mapping[Device, str]
    ) -> set[str] | None:
        from cgdev.schedulers.torque import count

        return count.follow(context, node, wanted)

    def resume(self, context: Context) -> list[Finding]:
        from cgdev.schedulers.torque import recovery

        return recovery.resume(context)
