"""Puts a lease into force: makes the job's cgroup, applies its rules, and moves a process in.

The caller holds the lock. A cgroup is in the ledger before it is made, and a process is moved
last, so a command that is killed leaves no job half confined and no cgroup that is unknown.
"""

from __future__ import annotations

import contextlib
import os

from cgdev.cgroups import mounts, tree
from cgdev.context import Context
from cgdev.errors import BadInputError, CgdevError, NodeFaultError, cause_with_path
from cgdev.jobs import filters
from cgdev.state.leases import JobCgroup, Lease, Ledger, live_lease
from cgdev.system import processes
from cgdev.system.processes import Process

LATEST_JOINED = 31


def confine(context: Context, job: str, path: str, *, make: bool = False) -> Lease:
    """Enforce a job's lease on its scheduler's cgroup, and move nothing.

    With `make`, a cgroup that the scheduler has not made yet is made for it to adopt.
    """
    context.insist_on_control("confine a job")
    hierarchy = mounts.containing(os.path.dirname(path))
    version = hierarchy.version
    known = context.scan().exclusive_nodes() if version == 1 else set()
    with context.lock():
        ledger = context.ledger()
        lease = live_lease(ledger, job)
        # A job of many steps must not grow its lease without end.
        lease.cgroups = [c for c in lease.cgroups if c.exists()]
        made = any(c.path == path and c.made for c in lease.cgroups)
        if made or (make and not os.path.exists(path)):
            set_up(ledger, lease, JobCgroup(path, version, hierarchy.identity()), None, saved=True)
            return lease
        try:
            cgroup = JobCgroup(path, version, hierarchy.identity(), os.stat(path).st_ino)
            if cgroup not in lease.cgroups:
                lease.cgroups = [*lease.cgroups, cgroup]
                ledger.save()
            filters.install(lease, cgroup, known)
        except OSError as error:
            raise NodeFaultError(f"cannot confine job {job}: {cause_with_path(error)}") from None
    return lease


def enter(
    ledger: Ledger,
    lease: Lease,
    hierarchy: mounts.Hierarchy,
    parent: str | None,
    process: Process | None,
    saved: bool,
) -> None:
    """Make a cgroup below `parent`, or below the process's own, unless it is in the job already.

    `saved` says whether the ledger on disk has the lease yet.
    """
    name = tree.name_for(lease.job, lease.token)
    path = f"{os.path.realpath(parent)}/{name}" if parent else ""
    if process:
        try:
            here = hierarchy.cgroup_of(process.pid)
        except processes.GONE:
            raise BadInputError(f"no running process has pid {process.pid}") from None
        for cgroup in lease.cgroups:
            if mounts.is_within(here, cgroup.path) and cgroup.made:
                set_up(ledger, lease, cgroup, None, saved)
                _raise_limits(lease, process)
                return
        path = path or f"{here}/{name}"
        _insist_on_narrowing(ledger, lease, here, path)
    set_up(ledger, lease, JobCgroup(path, hierarchy.version, hierarchy.identity()), process, saved)


def _insist_on_narrowing(ledger: Ledger, lease: Lease, source: str, target: str) -> None:
    """A process in another job can only go deeper, where it gains none of this job's devices."""
    for other in ledger.leases.values():
        for path in (cgroup.path for cgroup in other.cgroups if other is not lease):
            if not mounts.is_within(source, path):
                continue
            foreign = {d.id for d in lease.devices} - {d.id for d in other.devices}
            if not mounts.is_within(target, path) or (foreign and other.rules is not None):
                raise BadInputError(
                    f"the process is in job {other.job}, whose limits job {lease.job} cannot lift"
                )


def set_up(
    ledger: Ledger, lease: Lease, cgroup: JobCgroup, process: Process | None, saved: bool
) -> None:
    """Record, make and confine a cgroup, then move the process. A new one is undone on failure."""
    earlier, joined = lease.cgroups, lease.joined
    try:
        if process and process not in joined:
            lease.joined = [*joined[:1], *joined[1:][1 - LATEST_JOINED :], process]
        if cgroup not in earlier:
            lease.cgroups = [*earlier, cgroup]
        if (lease.cgroups, lease.joined) != (earlier, joined) or not saved:
            ledger.save()
        tree.make(cgroup.path)
        # Always, because a command that was killed may have left the cgroup without its rules.
        filters.install(lease, cgroup)
        if process:
            _raise_limits(lease, process)
            if processes.is_gone(process):
                raise BadInputError(f"pid {process.pid} exited before it could join the job")
            tree.enter(cgroup.path, process.pid)
    except BaseException:
        lease.joined = joined
        if cgroup not in earlier and _try_to_remove(cgroup):
            lease.cgroups = earlier
        try_to_save(ledger)
        raise


def _raise_limits(lease: Lease, process: Process) -> None:
    if lease.rdma:
        processes.unlimit_locked_memory(process.pid)


def reapply(lease: Lease) -> None:
    for cgroup in lease.cgroups:
        if cgroup.made and cgroup.exists():
            filters.install(lease, cgroup)


def _try_to_remove(cgroup: JobCgroup) -> bool:
    try:
        return tree.remove(cgroup.path)
    except OSError:
        return False


def try_to_save(ledger: Ledger) -> None:
    """While undoing, the first failure is the one to report."""
    with contextlib.suppress(CgdevError):
        ledger.save()
