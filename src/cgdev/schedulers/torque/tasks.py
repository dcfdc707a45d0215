"""Decides whether a process that the job starter runs in may go on, and confines it.

Of what the caller says, only the job's id and two flags are read. Its pid and uid are the kernel's.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from cgdev.cgroups import mounts
from cgdev.context import Context
from cgdev.errors import BadInputError, NodeFaultError, cause_with_path, printable
from cgdev.hardware.inventory import Inventory
from cgdev.jobs import confine, events, grant
from cgdev.model import variables
from cgdev.model.devices import Device
from cgdev.plan import environment
from cgdev.schedulers.torque import mom, rejections, scripts
from cgdev.state import leases
from cgdev.state.leases import Lease
from cgdev.system import processes, syslog

NO_CHANGES = variables.Environment({}, {})


class Caller(NamedTuple):
    pid: int
    uid: int


def answer(context: Context, mom_priv: str, caller: Caller, message: bytes) -> bytes:
    """Words with a NUL after each. torque_hooks/starter is the other end.

    message: JOB, KIND (batch, interactive or task), RDMA (1 or 0)
    answer:  stop, STATUS, REASON, end
             run or login, then =NAME=VALUE to set, ?NAME=VALUE to set if unset, -NAME to unset, end
    """
    job, kind, rdma, lease, variables = "-", "task", "0", None, NO_CHANGES
    try:
        fields = os.fsdecode(message).split("\0")
        if len(fields) != 4 or fields[3]:
            raise BadInputError("the request is not one that the job starter sends")
        job, kind, rdma, _ = fields
        leases.check_job_id(job)
        lease = context.ledger().leases.get(job)
        if lease:
            variables = _admit(context, lease, caller, rdma == "1")
        else:
            variables = _admit_without_lease(context, mom_priv, job, caller, rdma == "1")
    except Exception as error:
        reason = printable(cause_with_path(error))
        if not scripts.audits(context):
            events.refused(job[:200], str(caller.uid), "", f"pid {caller.pid}: {reason}")
            return _words("stop", str(getattr(error, "status", NodeFaultError.status)), reason)
        syslog.log(syslog.WARNING, f"mode=audit lets pid {caller.pid} go on: {reason}")
    return _words(
        "login" if _is_login_shell(mom_priv, lease, caller, kind) else "run",
        *(f"?{name}={value}" for name, value in variables.defaults.items()),
        *(f"-{k}" if v is None else f"={k}={v}" for k, v in variables.forced.items()),
    )


def _words(*words: str) -> bytes:
    return os.fsencode("".join(f"{word}\0" for word in (*words, "end")))


def _admit(context: Context, lease: Lease, caller: Caller, rdma: bool) -> variables.Environment:
    job = lease.job
    if lease.scheduler != scripts.SCHEDULER or lease.uid != caller.uid:
        raise BadInputError(f"job {job} is not a Torque job of uid {caller.uid}")
    if lease.keeper and processes.is_gone(lease.keeper):
        raise BadInputError(f"job {job} has ended")
    refusal = rejections.load(context).get(job)
    if refusal and refusal.token == lease.token:
        raise BadInputError(f"job {job} cannot run on {os.uname().nodename}: {refusal.reason}")

    _insist_on_owner(caller)
    here = mounts.for_jobs(context.cgroup_parent).cgroup_of(caller.pid)
    # pbs_mom starts nothing in a user's own cgroups, whose names and number that user chooses.
    if os.stat(here).st_uid != 0:
        raise BadInputError(f"pid {caller.pid} is in a cgroup that is not root's")
    theirs = mom.cgroup_around(here, job)
    if theirs:
        # Again, because a prologue that was killed may have left it without its rules.
        confine.confine(context, job, theirs)
    else:
        grant.join(context, job, caller.pid, lease.token)

    if lease.rules is None:
        return NO_CHANGES
    if rdma and not lease.rdma:
        return _switch_rdma_on(context, caller, context.scan(remember=False), lease.devices)
    if lease.rdma:
        processes.unlimit_locked_memory(caller.pid)
    return lease.env


def _admit_without_lease(
    context: Context, mom_priv: str, job: str, caller: Caller, rdma: bool
) -> variables.Environment:
    record = _own_job_file(mom_priv, job, caller)
    # A copy can keep an older mtime. The ctime says when the file came to this node.
    if record and 0 < record.started < int(os.stat(f"{mom_priv}/prologue").st_ctime):
        complaint = f"job={job} is older than the hooks, so pid {caller.pid} is not confined"
        syslog.log(syslog.WARNING, complaint)
        return NO_CHANGES
    inventory = context.scan(remember=False)
    if not inventory.is_bare():
        raise NodeFaultError(f"job {job} has no lease on this node; its prologue did not finish")
    if rdma and record and not context.config.audit:
        _insist_on_owner(caller)
        return _switch_rdma_on(context, caller, inventory, [])
    return NO_CHANGES


def _own_job_file(mom_priv: str, job: str, caller: Caller) -> mom.JobFile | None:
    try:
        record = mom.job_file(mom_priv, job)
    except (OSError, ValueError):
        return None
    return record if record and record.uid == caller.uid else None


def _insist_on_owner(caller: Caller) -> None:
    """The process that connected may have left its socket to another, and its pid to a stranger."""
    if processes.uids(caller.pid) != {caller.uid}:
        raise BadInputError(f"pid {caller.pid} is not a process of uid {caller.uid}")


def _switch_rdma_on(
    context: Context, caller: Caller, inventory: Inventory, held: list[Device]
) -> variables.Environment:
    processes.unlimit_locked_memory(caller.pid)
    return environment.for_job(inventory, held, context.config, rdma=True)


def _is_login_shell(mom_priv: str, lease: Lease | None, caller: Caller, kind: str) -> bool:
    """With a job starter, Torque no longer starts the job's shell as a login shell."""
    if kind not in mom.settings(mom_priv).login_shells:
        return False
    if lease is None:
        return True
    # mpirun hands its own variables to its tasks, so they too look like the shell.
    fields = processes.status(caller.pid)
    return bool(fields and lease.keeper and int(fields[3]) == lease.keeper.pid)
