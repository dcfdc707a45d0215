"""The prologue and the epilogue, on a job's first node and on its sisters.

`qsub -T` makes Torque run one script in place of another, so a script's name says nothing. The
role comes from the number of arguments and from PBS_NODENUM, which no user can set.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import NamedTuple

from cgdev.cgroups import mounts
from cgdev.context import Context
from cgdev.errors import (
    BadInputError,
    CgdevError,
    ConfigError,
    NodeFaultError,
    cause,
    cause_with_path,
    warn,
)
from cgdev.hardware.inventory import Inventory
from cgdev.jobs import confine, events, grant, release
from cgdev.model.devices import Request
from cgdev.schedulers.torque import assignment, mom, rejections
from cgdev.state import leases
from cgdev.state.leases import Lease
from cgdev.system import processes, syslog

SCHEDULER = "torque"
PROLOGUE_ARGUMENTS, EPILOGUE_ARGUMENTS = 7, 10
# A sister saves its job file only after its prologues. Another prologue can overlap with those
# for as long as the wrapper lets it run, which is half of this.
JOB_FILE_SECONDS = 120


class RootStarterError(ConfigError):
    """The job would run as root, which audit mode must not let pass either."""


class Call(NamedTuple):
    mom_priv: str
    job: str
    user: str
    node_number: int
    # The script's parent. On a sister that is pbs_mom itself.
    parent: int


def run(context: Context, mom_priv: str, parent: int, arguments: list[str]) -> int:
    job, user = [*arguments, "", ""][:2]
    ending = len(arguments) >= EPILOGUE_ARGUMENTS
    asked: list[str] = []
    try:
        number = os.environ.get("PBS_NODENUM", "")
        if len(arguments) < PROLOGUE_ARGUMENTS or not number.isdecimal():
            raise NodeFaultError("this is not how pbs_mom calls a prologue or an epilogue")
        leases.check_job_id(job)
        call = Call(mom_priv, job, user, int(number), parent)
        if ending:
            _epilogue(context, call, session=arguments[4])
        else:
            _prologue(context, call, asked)
    except Exception as error:
        reason = cause_with_path(error)
        if ending:
            # A sister's failed epilogue takes the node down. A lease holds only its own devices.
            syslog.log(syslog.ERROR, f"cannot release job={job} user={user}: {reason}")
        elif audits(context) and not isinstance(error, RootStarterError):
            syslog.log(syslog.WARNING, f"mode=audit lets job={job} user={user} go on: {reason}")
        else:
            events.refused(job, user, ",".join(asked), reason)
            raise
    return 0


def audits(context: Context) -> bool:
    try:
        return context.config.audit
    except CgdevError:
        return False


def _prologue(context: Context, call: Call, asked: list[str]) -> None:
    """`asked` collects the request as it becomes known, for the log line of a refusal."""
    settings = mom.settings(call.mom_priv)
    if settings.has_our_starter and settings.starter_is_root:
        raise RootStarterError(
            f"the job would run as root; remove $job_starter_run_privileged from "
            f"{call.mom_priv}/config, and restart pbs_mom"
        )
    inventory = context.scan()
    if call.node_number:
        numbers = assignment.on_sister(call.job, call.node_number, inventory, context.config)
    else:
        numbers = assignment.on_first_node(call.mom_priv, call.job)
    gres = os.environ.get("PBS_RESOURCE_GRES", "")
    asked += [f"gpu/{number}" for number in numbers] + [gres[:80]] * bool(gres)
    try:
        request = assignment.wishes(gres, context.config)._replace(
            devices=assignment.gpu_ids(numbers, inventory, context.config)
        )
        if request == Request() and inventory.is_bare():
            return
        lease = _start(context, call, request, inventory)
        events.granted(lease)
        if not settings.has_starter and all(cgroup.made for cgroup in lease.cgroups):
            syslog.log(
                syslog.WARNING,
                f"TM tasks of job={call.job} are not confined: "
                f"{call.mom_priv}/config has no $job_starter",
            )
    except BadInputError as error:
        pass

        if not gres:
            # Torque chose all of this request, so the job must not end for it.
            raise NodeFaultError(str(error)) from None
        refusal = rejections.Refusal(cause(error))
        if context.config.audit or not (call.node_number or settings.has_our_starter):
            raise
        if call.node_number and call.job not in rejections.load(context):
            rejections.note(context, call.job, refusal)
            raise
        lease = _start(context, call, Request(), inventory)
        rejections.note(context, call.job, refusal._replace(token=lease.token))
        events.refused(call.job, call.user, ",".join(asked), refusal.reason)
        warn(f"job {call.job} gets no device: {refusal.reason}")


def _start(context: Context, call: Call, request: Request, inventory: Inventory) -> Lease:
    terms = grant.Terms(user=call.user, uid=processes.uid_of(call.user), scheduler=SCHEDULER)
    if terms.uid is None:
        raise NodeFaultError(f"this node cannot look up the user {call.user!r}")
    if call.node_number:
        theirs = mom.cgroup_on_sister(context.cgroup_parent, call.job)
    else:
        mom.insist_on_starter(call.mom_priv, call.parent)
        here = mounts.for_jobs(context.cgroup_parent).cgroup_of(call.parent)
        theirs = mom.cgroup_around(here, call.job)
        # A move out of Torque's cgroup would shed Torque's rules, and leave its tasks behind.
        terms = terms._replace(keeper=call.parent, pid=None if theirs else call.parent)

    _clear_away(context, call)
    if context.config.torque_gpu_numbering == "vendor_index":
        leases = context.ledger().leases.values()
        others = [x for x in leases if x.scheduler == SCHEDULER and not release.is_finished(x)]
        assignment.insist_on_same_indexes(request.devices, inventory, others)
    lease = grant.grant(context, call.job, request, terms, inventory)
    try:
        return confine.confine(context, call.job, theirs) if theirs else lease
    except BaseException:
        # After a failed prologue a sister runs no epilogue.
        # The first failure is the one to report, and the next grant reaps the lease.
        with suppress(CgdevError):
            release.release(context, call.job, lambda current: current.token == lease.token)
        raise


def _clear_away(context: Context, call: Call) -> None:
    """Release what no epilogue did: an earlier run of this job, and other jobs that are over."""
    for lease in context.ledger().leases.values():
        if lease.scheduler != SCHEDULER:
            continue
        if lease.job == call.job and not lease.ending:
            if not (lease.keeper and lease.keeper == processes.find(call.parent)):
                _release(context, lease)
        elif is_forgotten(call.mom_priv, lease):
            try:
                _release(context, lease)
            except CgdevError as error:
                warn(str(error))  # It matters to this job only if it needs those devices.


def is_forgotten(mom_priv: str, lease: Lease) -> bool:
    if lease.keeper:
        may_be_over = processes.is_gone(lease.keeper)
    else:
        may_be_over = time.time() - lease.granted > JOB_FILE_SECONDS
    # An ending lease has had its release, and no prologue waits for its survivors again.
    return may_be_over and not lease.ending and not mom.has_job(mom_priv, lease.job)


def _epilogue(context: Context, call: Call, session: str) -> None:
    def is_this_run(lease: Lease) -> bool:
        if lease.scheduler != SCHEDULER:
            return False
        if lease.keeper is None:
            # pbs_mom runs a sister's scripts itself, one at a time, so none of them is late.
            return call.node_number > 0
        return session == str(lease.keeper.pid) or processes.is_gone(lease.keeper)

    # Where there is no lease, as on a node with no accelerators, leave no lock file either.
    lease = context.ledger().leases.get(call.job)
    if lease and is_this_run(lease):
        _release(context, lease)


def _release(context: Context, lease: Lease) -> None:
    release.release(context, lease.job, lambda current: current.token == lease.token)
