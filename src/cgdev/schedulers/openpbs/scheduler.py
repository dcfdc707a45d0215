"""OpenPBS, as the rest of cgdev sees it."""

from __future__ import annotations

import sys

from cgdev.context import Context
from cgdev.errors import BadInputError, printable
from cgdev.schedulers.interface import Installation, Report, Scheduler
from cgdev.schedulers.openpbs import host, jobs, protocol
from cgdev.system import syslog

EVENTS = {
    "begin": (jobs.begin, "job user node chunks"),
    "launch": (jobs.launch, "job user node chunks pid"),
    "attach": (jobs.attach, "job user node chunks pid"),
    "end": (jobs.end, "job hook"),
    "crash": (jobs.crash, "job reason"),
    "startup": (host.startup, ""),
    "periodic": (host.periodic, "jobs hook"),
}


class OpenPbs(Scheduler):
    daemon = "pbs_mom"

    def hook(self, context: Context, words: list[str]) -> int:
        if len(words) != 1 or words[0] not in EVENTS:
            raise BadInputError(
                f"hook openpbs takes one of {', '.join(EVENTS)}, not {' '.join(words)!r}; "
                "it is for the hook that `cgdev setup openpbs` writes"
            )
        context.require_control("run an OpenPBS hook")
        handle, needed = EVENTS[words[0]]
        call = protocol.parse(sys.stdin.buffer.read(), needed.split())
        try:
            handle(context, call)
        except Exception as error:
            failure = syslog.explained(error)
            if not call.chunks:  # The rejection of a job has been logged.
                syslog.log(syslog.ERROR, f"{words[0]} failed: {failure}")
            protocol.answer(refusal=printable(str(failure)))
            return failure.status
        protocol.answer(done=True)
        return 0

    def installation(self, command: list[str], directory: str | None) -> Installation:
        from cgdev.schedulers.openpbs import setup

        return setup.plan(command, directory)

    def inspect(self, context: Context, pid: int) -> Report:
        from cgdev.schedulers.openpbs import checks

        return checks.inspect(context, pid)

    def drain(self, node: str, reason: str | None) -> bool:
        from cgdev.schedulers import pbsnodes

        return pbsnodes.drain(node, reason, is_torque=False)
