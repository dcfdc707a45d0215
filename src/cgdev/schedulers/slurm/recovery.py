"""What follows a prolog that fails: a drain that says why, a requeue, and the node's return.

Left to itself, Slurm drains the node as "Prolog error" and holds the job. But a drain that is there
keeps its reason, and a job that is pending again is left alone. So both are done first.
"""

from __future__ import annotations

import os
import re
from typing import Any

from cgdev.context import Context
from cgdev.errors import BusyError, CgdevError, DeviceFaultError
from cgdev.model.findings import Finding
from cgdev.schedulers import client, outages
from cgdev.schedulers import drain as drains
from cgdev.schedulers.slurm.controller import SilentControllerError
from cgdev.schedulers.slurm.drain import drain
from cgdev.schedulers.slurm.job import NAME, SlurmJob
from cgdev.system import syslog

# Slurm's own default for MaxBatchRequeue.
MOST_REQUEUES = 5


def after_failure(job: SlurmJob, error: CgdevError) -> None:
    """It raises nothing: whatever fails here, Slurm still drains the node and holds the job."""
    reason = outages.reason_for(job.own_id, error)
    may_pass = isinstance(error, (DeviceFaultError, BusyError, SilentControllerError))
    try:
        # Slurm has handed the device out, so it is not drained, whatever it was told.
        drains.forget_devices(job.context)
        facts = {"conf": job.conf_path, "program": job.program, "given": job.files_given()}
        # A cause that cannot be seen from outside a job would seem gone, and hold job after job.
        if may_pass or _is_seen(job.context, job.node, facts):
            outages.Outages(job.context, NAME).add(job.node, reason, facts)
    except (CgdevError, OSError) as trouble:
        syslog.complain(f"the node will not come back by itself: {trouble}")
    try:
        drain(job.node, reason)
        # Only now, or the job could come straight back.
        if may_pass:
            _requeue(job)
    except CgdevError as trouble:
        syslog.complain(f"job={job.own_id} is left to Slurm: {trouble}")


def _requeue(job: SlurmJob) -> None:
    """This gets round Slurm's own limit, so one job could drain every node."""
    limit = job.conf.settings.get("maxbatchrequeue", "")
    restarts = os.environ.get("SLURM_JOB_RESTART_COUNT", "0")
    if not restarts.isdecimal() or int(restarts) >= (
        int(limit) if limit.isdecimal() else MOST_REQUEUES
    ):
        return
    # A heterogeneous job goes by its leader. The id of one task of an array stands for them all.
    name = os.environ.get("SLURM_HET_JOB_ID")
    if not name:
        listing = ("--noheader", "--array", "--format=%A %F %K", f"--jobs={job.own_id}")
        task = re.search(rf"(?m)^{job.own_id} (\d+) (\d+)$", client.run("squeue", *listing))
        name = f"{task[1]}_{task[2]}" if task else job.own_id
    client.run("scontrol", "requeue", name)


def resume(context: Context) -> list[Finding]:
    return outages.Outages(context, NAME).resume(
        lambda node, note: _rehearse(context, node, note["facts"]),
        lambda node, note: drain(node, None, note["reasons"], note["env"]),
    )


def _rehearse(context: Context, node: str, facts: dict[str, Any]) -> None:
    job = SlurmJob(context, "0", 0, node, facts["conf"], facts["program"])
    job.rehearse(facts["given"], spared=drains.drained_alone(context))


def _is_seen(context: Context, node: str, facts: dict[str, Any]) -> bool:
    try:
        _rehearse(context, node, facts)
    except CgdevError:
        return True
    return False
