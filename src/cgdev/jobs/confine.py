"""Puts a lease into force: on a cgroup that cgdev makes for the job, or on its scheduler's own.

A cgroup is in the ledger before it is made, and a process is moved last. So a command that is
killed leaves no job half confined, and no cgroup that is unknown.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

from cgdev.cgroups import filters, mounts, tree
from cgdev.context import Context
from cgdev.errors import BadInputError, CgdevError, failing_as
from cgdev.hardware.inventory import Inventory
from cgdev.jobs import guard
from cgdev.jobs.draft import process_of, refreshed
from cgdev.state.lease import JobCgroup, Lease, check_job_id
from cgdev.state.ledger import Ledger
from cgdev.system import processes, syslog
from cgdev.system.processes import Process

LATEST_JOINED = 31


def join(context: Context, job: str, pid: int, token: str | None = None) -> Lease:
    """Move a process into the job's cgroup, which is made below the process's own if need be."""
    check_job_id(job)
    context.require_control("move a process into a job")
    process = process_of(pid)
    # Until a job has a process, nothing keeps its driver from reloading under other numbers.
    lease = context.ledger().live(job, token)
    inventory = None if lease.cgroups else _scan(context, lease)
    with context.transaction() as ledger:
        lease = ledger.live(job, token)
        if inventory and not lease.cgroups:
            lease = ledger.put(refreshed(inventory.config, inventory, ledger, lease))
            ledger.save()
            guard.follow(context, ledger)
        parent = context.cgroup_parent or lease.cgroup_parent
        return enter(ledger, lease, mounts.for_jobs(parent), parent, process)


def confine(context: Context, job: str, path: str, token: str | None = None) -> Lease:
    """Enforce a job's lease on its scheduler's cgroup, and move nothing."""
    context.require_control("confine a job")
    hierarchy = mounts.containing(os.path.dirname(path))
    lease = context.ledger().live(job, token)
    # A ledger of format 1 knows the numbers of leased devices only.
    inventory = _scan(context, lease) if lease.settings is None else None
    with context.transaction() as ledger:
        lease = ledger.live(job, token)
        ledger.accelerators |= inventory.exclusive_files() if inventory else set()
        with failing_as(f"cannot confine job {job}", with_path=True):
            cgroup = hierarchy.foreign(path)
            if cgroup not in lease.cgroups:
                # A job of many steps must not grow its lease without end.
                kept = [each for each in lease.cgroups if each.exists()]
                lease = ledger.put(lease._replace(cgroups=[*kept, cgroup]))
                ledger.save()
            filters.enforce(cgroup, lease.whitelist, ledger.accelerators, lease)
    return lease


def _scan(context: Context, lease: Lease) -> Inventory | None:
    """A job that has begun does without, if it must."""
    try:
        return context.scan(lease=lease) if lease.sysroot == context.sysroot else None
    except CgdevError as error:
        syslog.complain(f"job={lease.job} goes by the device numbers in its lease: {error}")
        return None


def reapply(ledger: Ledger, lease: Lease, cgroups: Iterable[JobCgroup]) -> None:
    for cgroup in cgroups:
        if cgroup.exists():
            filters.enforce(cgroup, lease.whitelist, ledger.accelerators, lease)


def enter(
    ledger: Ledger,
    lease: Lease,
    hierarchy: mounts.Hierarchy,
    parent: str | None,
    process: Process | None,
) -> Lease:
    """Make a cgroup below `parent`, or below the process's own, unless it is in the job already."""
    name = tree.name_for(lease.job, lease.token)
    path = f"{os.path.realpath(parent)}/{name}" if parent else ""
    if process:
        try:
            here = hierarchy.cgroup_of(process.pid)
        except processes.GONE:
            raise BadInputError(f"no running process has pid {process.pid}") from None
        for cgroup in lease.cgroups:
            if mounts.is_within(here, cgroup.path) and cgroup.made:
                _raise_limits(lease, process)
                return _set_up(ledger, lease, cgroup, None)
        path = path or f"{here}/{name}"
        _require_narrowing(ledger, lease, here, path)
    return _set_up(ledger, lease, JobCgroup(path, hierarchy.version, hierarchy.identity()), process)


def _require_narrowing(ledger: Ledger, lease: Lease, source: str, target: str) -> None:
    """A process in another job can only go deeper, where it gains none of this job's devices."""
    for other in ledger.leases.values():
        for path in (cgroup.path for cgroup in other.cgroups if other.job != lease.job):
            if not mounts.is_within(source, path):
                continue
            foreign = {d.id for d in lease.devices} - {d.id for d in other.devices}
            if not mounts.is_within(target, path) or (foreign and other.enforced):
                raise BadInputError(
                    f"the process is in job {other.job}, whose limits job {lease.job} cannot lift"
                )


def _set_up(ledger: Ledger, before: Lease, cgroup: JobCgroup, process: Process | None) -> Lease:
    """Record, make and confine a cgroup, then move the process. A new one is undone on failure."""
    cgroups, joined = before.cgroups, before.joined
    if process and process not in joined:
        joined = [*joined[:1], *joined[1:][1 - LATEST_JOINED :], process]
    if cgroup not in cgroups:
        cgroups = [*cgroups, cgroup]
    lease = ledger.put(before._replace(cgroups=cgroups, joined=joined))
    try:
        ledger.save()
        tree.make(cgroup.path)
        # Always, because a command that was killed may have left the cgroup without its rules.
        filters.enforce(cgroup, lease.whitelist, ledger.accelerators, lease)
        if process:
            _raise_limits(lease, process)
            if processes.is_gone(process):
                raise BadInputError(f"pid {process.pid} exited before it could join the job")
            tree.enter(cgroup.path, process.pid)
    except BaseException:
        # The first failure is the one to report.
        ledger.put(before._replace(cgroups=cgroups))
        with suppress(OSError):
            if cgroup not in before.cgroups and tree.remove(cgroup.path):
                ledger.put(before)
        with suppress(CgdevError):
            ledger.save()
        raise
    return lease


def _raise_limits(lease: Lease, process: Process) -> None:
    if lease.rdma:
        processes.unlimit_locked_memory(process.pid)
