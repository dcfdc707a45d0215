"""What follows a prolog that fails: a drain that says why, a requeue, and the node's return.

Left to itself, Slurm drains the node as "Prolog error" and holds the job. But a drain that is there
keeps its reason, and a job that is pending again is left alone. So both are done first.
"""

from __future__ import annotations

import json
import os
import re
from typing import Any

from cgdev.context import Context
from cgdev.errors import BusyError, CgdevError, DeviceFaultError, printable
from cgdev.model.findings import Finding, ok, warning
from cgdev.schedulers import drain as drains
from cgdev.schedulers.slurm import slurmd
from cgdev.schedulers.slurm.drain import AFTER_PROLOG, drain
from cgdev.schedulers.slurm.job import SlurmJob
from cgdev.state.lasting import LastingFile
from cgdev.system import syslog

LONGEST_REASON = 200
# Slurm's own default for MaxBatchRequeue.
MOST_REQUEUES = 5


def after_failure(job: SlurmJob, error: CgdevError) -> None:
    """It raises nothing: whatever fails here, Slurm still drains the node and holds the job."""
    words = printable(str(error)).replace('"', "'").replace(" : ", ": ")
    reason = f"{AFTER_PROLOG}{job.own_id}: {words}"[:LONGEST_REASON].strip()
    is_devices_fault = isinstance(error, (DeviceFaultError, BusyError))
    try:
        note = {
            "reason": reason,
            "env": {name: os.environ.get(name, "") for name in ("PATH", "SLURM_CONF")},
            "program": job.program,
            "allocation": job.allocation,
            "order": json.dumps(slurmd.last_told(job.context, job.node)),
        }
        # A cause that cannot be seen from outside a job would seem gone, and hold job after job.
        if is_devices_fault or _obstacle(job.context, job.node, note):
            _change(job.context, job.node, note)
    except (CgdevError, OSError) as trouble:
        syslog.complain(f"the node will not come back by itself: {trouble}")
    try:
        drain(job.node, reason)
        # Only now, or the job could come straight back.
        if is_devices_fault:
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
        task = re.search(rf"(?m)^{job.own_id} (\d+) (\d+)$", drains.run("squeue", *listing))
        name = f"{task[1]}_{task[2]}" if task else job.own_id
    drains.run("scontrol", "requeue", name)


def resume(context: Context) -> list[Finding]:
    """Put back each of this host's nodes whose cause is gone."""
    context.require_control("resume the node")
    findings = []
    for node, note in _load(context).items():
        if _obstacle(context, node, note):
            continue
        try:
            if drain(node, None, only=note["reason"], env=note["env"]):
                findings.append(ok("drain", f"resumed the node {node}"))
                syslog.log(syslog.WARNING, findings[-1].message)
            _change(context, node, None, only=note)
        except CgdevError as error:
            message = f"cannot resume the node {node}: {error}"
            findings.append(warning("drain", message, "cgdev-resume.timer tries again"))
    return findings


def _obstacle(context: Context, node: str, note: dict[str, Any]) -> CgdevError | None:
    job = SlurmJob(context, "0", 0, node, note["env"]["SLURM_CONF"], note["program"])
    # The indexes mean nothing once slurmd has started again with other GRES.
    is_same = json.dumps(slurmd.last_told(context, node)) == note["order"]
    try:
        job.rehearse(note["allocation"] if is_same else {}, spared=drains.drained_alone(context))
    except CgdevError as error:
        return error
    return None


def _file(context: Context) -> LastingFile:
    """A drain outlasts the boot."""
    return LastingFile("slurm-drains", context.lib_directory, context.run_directory)


def _load(context: Context) -> dict[str, Any]:
    return dict(_file(context).load(_nodes) or {})


def _nodes(document: dict[str, Any]) -> dict[str, Any]:
    return dict(document["nodes"])


def _change(context: Context, node: str, note: dict[str, Any] | None, only: object = None) -> None:
    with context.lock():
        notes = _load(context)
        if only in (None, notes.get(node)):
            notes[node] = note
            _file(context).save({"nodes": {name: kept for name, kept in notes.items() if kept}})
