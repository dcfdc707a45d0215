"""Reads the calls of the plugin and of the scripts."""

from __future__ import annotations

import os

from cgdev.context import Context
from cgdev.errors import BadInputError, BusyError, CgdevError
from cgdev.schedulers.slurm import slurmd, steps, task_variables
from cgdev.schedulers.slurm.job import SlurmJob
from cgdev.system import syslog

STEP_KINDS = ("batch", "srun", "extern")


def run(context: Context, words: list[str]) -> int:
    event, *rest = words or [""]
    if event == "step" and len(rest) == 6 and rest[3] in STEP_KINDS:
        program, number, uid, kind, pid, rdma = rest
        job = _job(context, number, uid, program, event)
        with job.failing_closed():
            steps.begin(job, kind, int(_number(pid, "pid")), rdma == "1")
    elif event == "task" and len(rest) == 1:
        task_variables.answer(rest[0])
    elif event == "close" and len(rest) == 1:
        steps.close(context, int(_number(rest[0], "pid")))
    elif event == "faults" and len(rest) == 2:
        _job(context, rest[0], rest[1], None, event).comment_on_faults()
    elif event == "start" and not rest:
        context.require_control("ask slurmd")
        slurmd.at_start(context, _variable("SLURM_CONF"))
    elif event == "resume" and not rest:
        from cgdev.schedulers import availability

        for finding in availability.reconcile(context):
            print(finding)
    elif (event == "prolog" and len(rest) <= 1) or (event == "epilog" and not rest):
        number, uid = _variable("SLURM_JOB_ID"), _variable("SLURM_JOB_UID")
        job = _job(context, number, uid, rest[0] if rest else None, event)
        # Slurm runs jobs on nodes that cannot look their users up.
        job.user = os.environ.get("SLURM_JOB_USER")
        if event == "prolog":
            _prolog(job)
        else:
            _epilog(job)
    else:
        raise BadInputError(f"the Slurm hook takes prolog or epilog, not {' '.join(words)!r}")
    return 0


def _prolog(job: SlurmJob) -> None:
    try:
        with job.failing_closed():
            job.prolog(os.environ.get("SLURM_JOB_GPUS", ""))
    except CgdevError as error:
        from cgdev.schedulers.slurm import node

        node.after_failed_prolog(job, error)
        raise


def _epilog(job: SlurmJob) -> None:
    with job.failing_closed():
        try:
            job.end()
        except BusyError as error:
            syslog.complain(str(error))  # The node can still run jobs that need other devices.


def _job(context: Context, number: str, uid: str, program: str | None, event: str) -> SlurmJob:
    node, conf = _variable("SLURMD_NODENAME"), _variable("SLURM_CONF")
    job = SlurmJob(
        context, _number(number, "job id"), int(_number(uid, "uid")), node, conf, program
    )
    job.choose_id(is_new=event == "prolog")
    return job


def _variable(name: str) -> str:
    if not os.environ.get(name):
        raise BadInputError(f"{name} is not set; only slurmd can call this hook")
    return os.environ[name]


def _number(text: str, what: str) -> str:
    if not (text.isascii() and text.isdecimal() and len(text) <= 10):
        raise BadInputError(f"the {what} {text[:80]!r} is not a number")
    return text
