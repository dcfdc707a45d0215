"""Decides whether a process that the job starter runs in may go on, and confines it.

Of what the caller says, only the job's id and two flags are read. Its pid and uid are the kernel's.
"""

from __future__ import annotations

import os

from cgdev import environment, node, processes
from cgdev.errors import BadInputError, NodeFaultError, cause_with_path, printable
from cgdev.records import Record
from cgdev.schedulers import journal
from cgdev.schedulers.torque import assignment, mom, refusals, scripts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cgdev.ledger import Lease
    from cgdev.site import Site

NO_CHANGES = environment.Environment({}, {})


class Caller(Record):
    pid: int
    uid: int


def answer(site: Site, mom_priv: str, caller: Caller, message: bytes) -> bytes:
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
        node.check_job_id(job)
        lease = site.ledger().leases.get(job)
        if lease:
            variables = _admit(site, lease, caller, rdma == "1")
        elif not _needs_no_lease(site, mom_priv, job, caller):
            raise NodeFaultError(
                f"job {job} has no lease on this node; its prologue did not finish"
            )
    except Exception as error:
        reason = printable(cause_with_path(error))
        if not scripts.audits(site):
            journal.refused(job[:200], str(caller.uid), "", f"pid {caller.pid}: {reason}")
            return _words("stop", str(getattr(error, "status", NodeFaultError.status)), reason)
        journal.log(journal.WARNING, f"mode=audit lets pid {caller.pid} go on: {reason}")
    return _words(
        "login" if _is_login_shell(mom_priv, lease, caller, kind) else "run",
        *(f"?{name}={value}" for name, value in variables.defaults.items()),
        *(f"-{k}" if v is None else f"={k}={v}" for k, v in variables.forced.items()),
    )


def _words(*words: str) -> bytes:
    return os.fsencode("".join(f"{word}\0" for word in (*words, "end")))


def _admit(site: Site, lease: Lease, caller: Caller, rdma: bool) -> environment.Environment:
    job = lease.job
    if lease.scheduler != scripts.SCHEDULER or lease.uid != caller.uid:
        raise BadInputError(f"job {job} is not a Torque job of uid {caller.uid}")
    if lease.ending or (lease.keeper and processes.is_gone(lease.keeper)):
        raise BadInputError(f"job {job} has ended")
    refusal = refusals.load(site).get(job)
    if refusal and refusal.token == lease.token:
        raise BadInputError(f"job {job} cannot run on {os.uname().nodename}: {refusal.reason}")

    hierarchy = mom.hierarchy(site.cgroup_parent)
    # The process that connected may have left its socket to another, and its pid to a stranger.
    if mom.uids(caller.pid) != {caller.uid}:
        raise BadInputError(f"pid {caller.pid} is not a process of uid {caller.uid}")
    here = hierarchy.cgroup_of(caller.pid)
    # pbs_mom starts nothing in a user's own cgroups, whose names and number that user chooses.
    if os.stat(here).st_uid != 0:
        raise BadInputError(f"pid {caller.pid} is in a cgroup that is not root's")
    theirs = mom.cgroup_around(here, job)
    if theirs:
        # Again, because a prologue that was killed may have left it without its rules.
        node.confine(site, job, theirs)
    else:
        node.join(site, job, caller.pid, lease.token)

    if lease.rules is None:
        return NO_CHANGES
    if rdma or lease.rdma:
        processes.unlimit_locked_memory(caller.pid)
    if rdma and not lease.rdma:
        inventory = site.scan(remember=False)
        held = [
            device for device in inventory.devices if device.id in {d.id for d in lease.devices}
        ]
        return environment.for_job(inventory, held, site.config, rdma=True)
    return lease.env


def _needs_no_lease(site: Site, mom_priv: str, job: str, caller: Caller) -> bool:
    return _is_older_than_the_hooks(mom_priv, job, caller) or assignment.is_bare(
        site.scan(remember=False), site.config
    )


def _is_older_than_the_hooks(mom_priv: str, job: str, caller: Caller) -> bool:
    try:
        record = mom.job_file(mom_priv, job)
        # A copy can keep an older mtime. The ctime says when the file came to this node.
        installed = int(os.stat(f"{mom_priv}/prologue").st_ctime)
    except (OSError, ValueError):
        return False
    return record is not None and record.uid == caller.uid and 0 < record.started < installed


def _is_login_shell(mom_priv: str, lease: Lease | None, caller: Caller, kind: str) -> bool:
    """With a job starter, Torque no longer starts the job's shell as a login shell."""
    if kind not in ("batch", "interactive"):
        return False
    if lease:
        # mpirun hands its own variables to its tasks, so they too look like the shell.
        fields = processes.status(caller.pid)
        if not (fields and lease.keeper and int(fields[3]) == lease.keeper.pid):
            return False
    return mom.wants_login_shell(mom_priv, kind)
