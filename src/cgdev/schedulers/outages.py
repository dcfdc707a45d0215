"""The nodes that a failed start has taken out of service, and their return.

The note comes first and the drain second, so that no drain is ever without its note.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cgdev.context import Context
from cgdev.errors import CgdevError, NodeFaultError, printable
from cgdev.jobs import faults
from cgdev.model.findings import Finding, ok, warning
from cgdev.schedulers.drain import AFTER_START
from cgdev.state.lasting import LastingFile
from cgdev.system import syslog

LONGEST_REASON = 200
# Jobs that start together fail together, and their drains come in any order.
MOST_REASONS = 32
# A note is kept until the node is seen to be back, and while its drain may still be on its way.
DRAIN_SECONDS = 120
PASSED_ON = ("PATH", "SLURM_CONF", "PBS_DEFAULT", "PBS_CONF_FILE")

# `reasons` and `env` are for the scheduler's command, and `facts` are the scheduler's own.
Note = dict[str, Any]


def reason_for(job: str, error: CgdevError) -> str:
    """With none of the marks that the schedulers' commands, or `pbsnodes.py`, would act on."""
    words = printable(f"{job}: {error}").replace('"', "'").replace(" : ", ": ").replace(" | ", " ")
    return (AFTER_START + words)[:LONGEST_REASON].strip()


class Outages:
    def __init__(self, context: Context, scheduler: str) -> None:
        self._context = context
        # A drain outlasts the boot.
        self._file = LastingFile(
            f"{scheduler}-drains", context.lib_directory, context.run_directory
        )

    def load(self) -> dict[str, Note]:
        try:
            return dict(self._file.load(lambda document: dict(document["nodes"])) or {})
        except NodeFaultError as error:
            syslog.complain(f"a node that is drained must be resumed by hand: {error}")
            return {}

    def add(self, node: str, reason: str, facts: dict[str, Any]) -> None:
        env = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
        with self._context.lock():
            notes = self.load()
            reasons = [*notes.get(node, {}).get("reasons", ()), reason][-MOST_REASONS:]
            notes[node] = {
                "reasons": reasons,
                "env": env,
                "facts": facts,
                "at": self._context.now(),
            }
            self._file.save({"nodes": notes})

    def resume(
        self, rehearse: Callable[[str, Note], object], undo: Callable[[str, Note], bool]
    ) -> list[Finding]:
        """Undo the drain of each node for which `rehearse` no longer raises an error."""
        self._context.require_control("resume the node")
        findings = []
        if notes := self.load():
            # No grant comes to a drained node, and so none tries a card that has failed to start.
            with suppress(CgdevError):
                faults.collect(self._context)
        for node, note in notes.items():
            try:
                rehearse(node, note)
            except CgdevError:
                continue
            try:
                if undo(node, note):
                    findings.append(ok("drain", f"resumed the node {node}"))
                    syslog.log(syslog.WARNING, findings[-1].message)
                else:
                    self._drop(node, note)
            except CgdevError as error:
                message = f"cannot resume the node {node}: {error}"
                findings.append(warning("drain", message, "it is tried again"))
        return findings

    def _drop(self, node: str, note: Note) -> None:
        if 0 <= self._context.now() - note["at"] < DRAIN_SECONDS:
            return
        with self._context.lock():
            notes = self.load()
            if notes.get(node) == note:
                del notes[node]
                self._file.save({"nodes": notes})
