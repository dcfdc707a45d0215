"""Asks slurmctld which GRES a job has on this node. The prolog is told only of GPUs."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress

from cgdev.errors import CgdevError, NodeFaultError
from cgdev.schedulers.slurm import hostlist
from cgdev.schedulers.slurm.conf import Release, release_in
from cgdev.schedulers.slurm.gres import GPU, GPU_SLICES
from cgdev.system import programs
from cgdev.system.waiting import attempts

# The indexes of each GRES name. A GRES that is only counted has no index.
Allocation = dict[str, list[int]]

# `npu:910b:2(IDX:0,3)`, `shard:1(0/2,1/2)` or `npu(CNT:2)`. A type can be the user's own text,
# but Slurm has split the request at colons and commas, so it holds neither.
ENTRY = r"([\w.-]+)(?::[^:,]*?)?(?::\d+\((?:IDX:([\d,-]*)|([\d/,]+))\)|\(CNT:\d+\))(?:,|\Z)"
NODE_LINE = r"(?m)^ *Nodes=(\S+) CPU_IDs=\S* Mem=\d+ GRES=(.*)$"
# scontrol prints every task of an array.
MOST_OUTPUT = 1 << 30


class ControllerError(CgdevError):
    """The controller's answer is missing or unclear. The node is not at fault."""

    status = 75


class SilentControllerError(ControllerError):
    """The controller gave no answer. A job's owner can cause an unclear answer, but not this."""


class Controller:
    def __init__(self, program: str | None) -> None:
        """`program` is the plugin's cgdev-job-gres. Without it, scontrol is asked."""
        self._program = program
        self._deadline = 0.0

    def allocation(self, job: str, node: str, seconds: float) -> Allocation:
        self._deadline = time.monotonic() + seconds
        try:
            ask = self._through_api if self._program else self._through_scontrol
            return parse(ask(job, node))
        except ValueError as error:
            raise ControllerError(f"cannot tell which GRES job {job} has: {error}") from None

    def release(self) -> Release:
        self._deadline = time.monotonic() + 10
        return release_in(self._run(self._program or "scontrol", "--version"))

    def _through_api(self, job: str, node: str) -> str:
        assert self._program
        nodes, *details = self._run(self._program, job).split("\0")
        names = hostlist.expand(nodes)
        if node not in names:
            raise ValueError(f"the controller says that it is not running on {node}")
        if len(details) - 1 not in (0, len(names)):
            raise ValueError(f"it has {len(names)} nodes, but the GRES of {len(details) - 1}")
        return details[names.index(node)] if len(details) > 1 else ""

    def _through_scontrol(self, job: str, node: str) -> str:
        """Ask scontrol. The job's owner can add false lines, but cannot remove the true line."""
        text = self._run("scontrol", "--details", "show", "job", job)
        if re.match(rf"JobId=\d+ ArrayJobId={job} ", text):
            # This id also means the whole array, and an owner can forge where one task's text ends.
            tasks = self._run("squeue", "--noheader", "--array", "--format=%A %K", f"--jobs={job}")
            task = re.search(rf"(?m)^{job} (\d+)$", tasks)
            if not task:
                raise ValueError("squeue does not list it")
            text = self._run("scontrol", "--details", "show", "job", f"{job}_{task[1]}")
        lines = re.findall(NODE_LINE, text)
        details = {detail for nodes, detail in lines if hostlist.contains(nodes, node)}
        if not details:
            raise ValueError(f"scontrol does not show it on {node}")
        if len(details) > 1:
            raise ValueError("its name, comment or other text imitates scontrol's GRES line")
        return str(details.pop())

    def _run(self, *command: str) -> str:
        failure = "no answer came in time"
        with suppress(programs.TimeLimitError):
            for left in attempts(self._deadline - time.monotonic(), 0.4, 3.0):
                done = programs.run(command, left, env=os.environ, most_output=MOST_OUTPUT)
                if not done.status:
                    return done.output
                failure = done.last_words
                if done.status == 127:  # The dynamic linker failed, as after an upgrade of Slurm.
                    raise NodeFaultError(f"cannot run {command[0]}: {failure}")
        raise SilentControllerError(f"cannot ask slurmctld about the job: {failure}")


def parse(detail: str) -> Allocation:
    allocation: Allocation = {}
    entry = re.compile(ENTRY, re.ASCII)
    position = 0
    while position < len(detail):
        found = entry.match(detail, position)
        if not found:
            raise ValueError(f"{detail[:200]!r} is not a list of GRES")
        name = GPU if found[1].lower() in GPU_SLICES else found[1].lower()
        shares = found[3].split(",") if found[3] else []
        indexes = [index for index, share in enumerate(shares) if not share.startswith("0/")]
        allocation.setdefault(name, []).extend(indexes or hostlist.numbers(found[2] or ""))
        position = found.end()
    return allocation
