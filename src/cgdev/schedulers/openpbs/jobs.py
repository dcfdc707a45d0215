"""The events of a job. PBS gives only counts, so cgdev picks the devices."""

from __future__ import annotations

import os

from cgdev.cgroups import mounts, tree
from cgdev.context import Context
from cgdev.errors import BadInputError, warn
from cgdev.jobs import events, grant, release
from cgdev.plan import environment
from cgdev.schedulers.openpbs import protocol, stages
from cgdev.schedulers.openpbs.protocol import SCHEDULER, Call
from cgdev.state.leases import Lease
from cgdev.system import processes


def begin(context: Context, call: Call) -> None:
    protocol.answer(audit=context.config.audit)
    if not context.config.audit:
        stages.write(context, call.job, stages.CLOSED)
    # A rerun's earlier end may be lost, or still on its way. It must not find its own lease.
    release.release(context, call.job, _is_ours)
    _grant(context, call)


def launch(context: Context, call: Call) -> None:
    """Confine the job's shell or a task, which is still root's, and give it its variables."""
    lease = _lease(context, call)
    if lease is None:
        return
    lease = grant.join(context, call.job, call.pid, lease.token)
    if lease.rules is None:
        return
    variables = lease.env
    if call.rdma and not lease.rdma:
        variables = environment.for_job(context.scan(), lease.devices, context.config, rdma=True)
        processes.unlimit_locked_memory(call.pid)
    protocol.answer(forced=variables.forced, defaults=variables.defaults)


def attach(context: Context, call: Call) -> None:
    """The pid is a user's word, which PBS checks only after the hook has run."""
    lease = _lease(context, call)
    if lease is None:
        return
    for other in context.ledger().leases.values():
        if other.job != call.job and any(call.pid in tree.members(c.path) for c in other.cgroups):
            raise BadInputError(f"pid {call.pid} is in job {other.job} already")
    if not processes.find(call.pid):
        raise BadInputError(f"no running process has pid {call.pid}")
    if processes.uids(call.pid) != {lease.uid}:
        raise BadInputError(f"pid {call.pid} does not belong to {lease.user}, the job's owner")
    # The job's cgroup would lie in a directory whose owner can remove it, and put any tree there.
    if os.stat(mounts.for_jobs(context.cgroup_parent).cgroup_of(call.pid)).st_uid != 0:
        raise BadInputError(f"pid {call.pid} is in a cgroup that is not root's")
    grant.join(context, call.job, call.pid, lease.token)


def end(context: Context, call: Call) -> None:
    """Both end and abort, of which a node may get either or both."""
    known = protocol.known_to_hook(call)
    try:
        # First, so that a launch which is still under way does not lease the devices again.
        if stages.read(context, call.job) == stages.LEASED:
            lease = context.ledger().leases.get(call.job)
            if lease is None or known(lease):
                stages.write(context, call.job, stages.CLOSED)
    finally:
        release.release(context, call.job, known)


def crash(context: Context, call: Call) -> None:
    """The hook's report of a call that died before it could log or undo anything."""
    events.refused(call.job, call.user, "", call.reason)
    if call.undo:
        release.release(context, call.job, _is_ours)


def _lease(context: Context, call: Call) -> Lease | None:
    """The lease that a process of this job must join, or None if the job needs none."""
    try:
        lease = context.ledger().leases.get(call.job)
    except Exception:
        protocol.answer(audit=context.config.audit)
        raise
    if lease and _is_ours(lease):
        protocol.answer(audit=lease.rules is None)
        return lease
    stage = stages.read(context, call.job)
    if stage is None:
        warn(f"job {call.job} began without cgdev, so pid {call.pid} is not confined")
        return None
    if stage == stages.EXEMPT and not call.rdma:
        return None
    protocol.answer(audit=context.config.audit)
    if stage == stages.CLOSED:
        raise BadInputError(f"job {call.job} has no lease on this node")
    # The job lives, and PBS still counts the devices as its own.
    return _grant(context, call)


def _grant(context: Context, call: Call) -> Lease | None:
    wish = protocol.request(call)
    inventory = context.scan()
    if inventory.is_bare() and not (wish.gpus or wish.npus or call.rdma):
        stages.write(context, call.job, stages.EXEMPT)
        return None
    terms = grant.Terms(call.user, processes.uid_of(call.user), scheduler=SCHEDULER)
    if terms.uid is None:
        raise BadInputError(f"this node has no user {call.user!r}")
    lease = grant.grant(context, call.job, wish, terms, inventory)
    if not _is_ours(lease):
        raise BadInputError(f"job {call.job} has a lease that OpenPBS did not ask for")
    events.granted(lease)
    try:
        stages.write(context, call.job, stages.LEASED)
    except BaseException:
        # A node that rejects a begin gets neither an abort nor an end.
        release.release(context, call.job, _is_ours)
        raise
    return lease


def _is_ours(lease: Lease) -> bool:
    return lease.scheduler == SCHEDULER
