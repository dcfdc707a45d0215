"""Slurm: what the SPANK plugin and the Prolog and Epilog scripts call.

    prolog [JOB_GRES]                        lease; the plugin names its way to the controller
    step JOB_GRES JOB UID KIND PID RDMA      confine the step of slurmstepd PID
    task QUESTION                            one task's variables
    epilog                                   release

Slurm drains the node when a prolog or an epilog fails, so they fail only for the node's faults.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from cgdev.context import Context
from cgdev.errors import BadInputError, CgdevError, cause_with_path, warn
from cgdev.jobs import events
from cgdev.system import processes

STEP_KINDS = ("batch", "srun", "extern")


class Job(NamedTuple):
    id: str
    uid: int
    node: str
    # The path of slurm.conf. On a configless node it is in slurmd's cache.
    conf: str
    # The prolog is told it. Slurm runs jobs on nodes that cannot look their users up.
    user_name: str | None = None

    @property
    def user(self) -> str:
        return self.user_name or processes.user_of(self.uid) or str(self.uid)


def hook(context: Context, words: list[str]) -> int:
    event, *rest = words or [""]
    if event == "task" and len(rest) == 1:
        from cgdev.schedulers.slurm import tasks

        tasks.answer(rest[0])
        return 0
    if event == "step" and len(rest) == 6 and rest[3] in STEP_KINDS:
        job = _job(rest[1], rest[2])
    elif (event == "prolog" and len(rest) <= 1) or (event == "epilog" and not rest):
        job = _job(_variable("SLURM_JOB_ID"), _variable("SLURM_JOB_UID"))
        job = job._replace(user_name=os.environ.get("SLURM_JOB_USER"))
    else:
        raise BadInputError(f"the Slurm hook takes prolog or epilog, not {' '.join(words)!r}")
    try:
        _carry_out(context, event, job, rest)
    except Exception as error:
        reason = cause_with_path(error)
        gpus = os.environ.get("SLURM_JOB_GPUS") if event == "prolog" else None
        events.refused(job.id, job.user, f"gpu:{gpus}" if gpus else "", f"{event}: {reason}")
        if not _is_audited(context, job):
            raise
        warn(f"job {job.id} goes on, as this is audit mode: {reason}")
    return 0


def _carry_out(context: Context, event: str, job: Job, words: list[str]) -> None:
    from cgdev.schedulers.slurm import leasing

    if event == "prolog":
        leasing.begin(context, job, os.environ.get("SLURM_JOB_GPUS", ""), *words)
    elif event == "epilog":
        leasing.end(context, job)
    else:
        from cgdev.schedulers.slurm import steps

        program, _, _, kind, pid, rdma = words
        steps.begin(context, job, program, kind, int(_number(pid, "pid")), rdma == "1")


def _is_audited(context: Context, job: Job) -> bool:
    """A job keeps the mode that it started in."""
    from cgdev.schedulers.slurm import leasing

    try:
        lease = leasing.find(context.ledger(), job)
    except CgdevError:
        lease = None
    try:
        return lease.rules is None if lease else context.config.audit
    except CgdevError:
        return False


def _job(number: str, uid: str) -> Job:
    return Job(
        id=_number(number, "job id"),
        uid=int(_number(uid, "uid")),
        node=_variable("SLURMD_NODENAME"),
        conf=_variable("SLURM_CONF"),
    )


def _variable(name: str) -> str:
    if not os.environ.get(name):
        raise BadInputError(f"{name} is not set; only slurmd can call this hook")
    return os.environ[name]


def _number(text: str, what: str) -> str:
    if not (text.isascii() and text.isdecimal() and len(text) <= 10):
        raise BadInputError(f"the {what} {text[:80]!r} is not a number")
    return text
