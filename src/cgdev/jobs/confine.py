"""Puts a lease into force: on a cgroup that cgdev makes for the job, or on its scheduler's own.

A cgroup is in the ledger before it is made, and a process is moved last. So a command that is
killed leaves no job half confined, and no cgroup that is unknown.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from cgdev.cgroups import filters, labels, mounts, tree
from cgdev.context import Context
from cgdev.errors import BadInputError, CgdevError, NodeFaultError, failing_as
from cgdev.hardware.inventory import Inventory
from cgdev.jobs import guard, refresh
from cgdev.jobs.draft import process_of
from cgdev.state.lease import JobCgroup, Lease, LeaseTest, check_job_id
from cgdev.state.ledger import Ledger
from cgdev.system import processes, syslog
from cgdev.system.processes import Process

# A lease remembers the first process that joined the job, and this many of the latest.
LATEST_JOINED = 31
# Of the empty cgroups that cgdev has made for a job, the first and these latest ones stay.
LATEST_CGROUPS = 7


def join(context: Context, job: str, pid: int, token: str | None = None) -> Lease:
    """Move a process into the job's cgroup, which is made below the process's own if need be."""
    check_job_id(job)
    context.require_control("move a process into a job")
    process = process_of(pid)
    with _fresh_lease(context, job, token) as (ledger, lease):
        parent = context.cgroup_parent or lease.cgroup_parent
        return enter(ledger, lease, mounts.for_jobs(parent), parent, process)


def prepare_for_child(context: Context, job: str, token: str) -> tuple[Lease, str | None]:
    """The cgroup that the caller's next child must enter, or None if it is born in the job."""
    context.require_control("start a process in a job")
    with _fresh_lease(context, job, token) as (ledger, lease):
        parent = context.cgroup_parent or lease.cgroup_parent
        cgroup, is_inside = _place(ledger, lease, mounts.for_jobs(parent), parent, os.getpid())
        return _set_up(ledger, lease, cgroup, None), None if is_inside else cgroup.path


def record_joined(context: Context, job: str, token: str, pid: int) -> Lease:
    """Record a process that has entered the job's cgroup by itself."""
    process = processes.find(pid)
    with context.transaction() as ledger:
        return ledger.put(_with_joined(ledger.live(job, token), process))


def confine(context: Context, job: str, path: str, token: str | None = None) -> Lease:
    """Enforce a job's lease on its scheduler's cgroup, and move nothing."""
    context.require_control("confine a job")
    hierarchy = mounts.containing(os.path.dirname(path))
    # A lease of format 1, or one rebuilt from its cgroup, comes with no list of all accelerators.
    with _scanned(context, job, token, lambda x: x.is_format_1 or x.lost) as (ledger, found):
        ledger.accelerators |= found.exclusive_files() if found else set()
        return _adopt(ledger, ledger.live(job, token), hierarchy, path)


def confine_by_hand(context: Context, job: str, path: str, token: str | None = None) -> Lease:
    """As `confine`, for the command and the library, whose caller may name any directory."""
    check_job_id(job)
    context.require_control("confine a job")
    if "\0" in path or not os.path.isdir(path):
        raise BadInputError(f"there is no cgroup {path!r}")
    path = os.path.realpath(path)
    try:
        hierarchy = mounts.containing(path)
    except NodeFaultError as error:
        raise BadInputError(str(error)) from None
    if path == hierarchy.mount_point:
        raise BadInputError(f"{path} is the root cgroup, which holds more than one job")
    with _fresh_lease(context, job, token) as (ledger, lease):
        for other in ledger.leases.values():
            inside = (c for c in other.cgroups if mounts.is_within(c.path, path) and c.exists())
            if other.job != job and any(inside):
                raise BadInputError(f"{path} holds job {other.job}")
        _require_narrowing(ledger, lease, path, path, path)
        for cgroup in lease.cgroups:
            if cgroup.made and cgroup.path == path:
                return _set_up(ledger, lease, cgroup, None)
        if hierarchy.version == 1 and labels.is_spent(path):
            raise BadInputError(
                f"{path} has served another job, and still denies that job's devices; "
                "make a new cgroup"
            )
        return _adopt(ledger, lease, hierarchy, path)


def _adopt(ledger: Ledger, lease: Lease, hierarchy: mounts.Hierarchy, path: str) -> Lease:
    with failing_as(f"cannot confine job {lease.job}", with_path=True):
        cgroup = hierarchy.foreign(path)
        if cgroup not in lease.cgroups:
            lease = ledger.put(_with_cgroup(lease, cgroup))
            ledger.save()
        _enforce(ledger, lease, cgroup)
    return lease


@contextmanager
def _fresh_lease(context: Context, job: str, token: str | None) -> Iterator[tuple[Ledger, Lease]]:
    """A transaction. A job with no cgroup yet gets fresh device numbers, in case of a reload."""
    with _scanned(context, job, token, lambda lease: not lease.cgroups) as (ledger, inventory):
        lease = ledger.live(job, token)
        if inventory and not lease.cgroups:
            lease = ledger.put(refresh.for_job(inventory.config, inventory, ledger, lease))
            ledger.save()
            guard.follow(context, ledger)
        yield ledger, lease


@contextmanager
def _scanned(
    context: Context, job: str, token: str | None, needs_scan: LeaseTest
) -> Iterator[tuple[Ledger, Inventory | None]]:
    """A transaction, and a scan from before it if the job's lease needs one."""
    with context.transaction() as ledger:
        lease = ledger.live(job, token)
        if not needs_scan(lease):
            yield ledger, None
            return
    inventory = _scan(context, lease)
    with context.transaction() as ledger:
        yield ledger, inventory


def _scan(context: Context, lease: Lease) -> Inventory | None:
    """Scan for a job that has begun. If the scan fails, the job keeps its lease's numbers."""
    try:
        return context.scan(lease=lease) if lease.sysroot == context.sysroot else None
    except CgdevError as error:
        syslog.complain(f"job={lease.job} keeps its lease's device numbers: {error}")
        return None


def reapply(ledger: Ledger, lease: Lease, cgroups: Iterable[JobCgroup]) -> None:
    for cgroup in cgroups:
        if cgroup.exists():
            _enforce(ledger, lease, cgroup)


def _enforce(ledger: Ledger, lease: Lease, cgroup: JobCgroup) -> None:
    filters.enforce(cgroup, lease.whitelist, ledger.accelerators, lease)
    labels.write(ledger, lease, cgroup)


def enter(
    ledger: Ledger,
    lease: Lease,
    hierarchy: mounts.Hierarchy,
    parent: str | None,
    process: Process | None,
) -> Lease:
    """Make a cgroup below `parent`, or below the process's own, unless it is in the job already."""
    cgroup, is_inside = _place(ledger, lease, hierarchy, parent, process.pid if process else None)
    if process and is_inside:
        _raise_limits(lease, process)
    return _set_up(ledger, lease, cgroup, None if is_inside else process)


def _place(
    ledger: Ledger, lease: Lease, hierarchy: mounts.Hierarchy, parent: str | None, pid: int | None
) -> tuple[JobCgroup, bool]:
    """The job's cgroup for a process, and whether the process is in it."""
    name = tree.name_for(lease.job, lease.token)
    path = f"{os.path.realpath(parent)}/{name}" if parent else ""
    if pid:
        try:
            here = hierarchy.cgroup_of(pid)
        except processes.GONE:
            raise BadInputError(f"no running process has pid {pid}") from None
        for cgroup in lease.cgroups:
            if mounts.is_within(here, cgroup.path) and cgroup.made:
                return cgroup, True
        path = path or f"{here}/{name}"
        _require_narrowing(ledger, lease, here, path, "the process")
    return JobCgroup(path, hierarchy.version, hierarchy.identity()), False


def _require_narrowing(ledger: Ledger, lease: Lease, source: str, target: str, what: str) -> None:
    """Reject a move that would take a process out of another job, or give that job a device."""
    for other in ledger.leases.values():
        for path in (cgroup.path for cgroup in other.cgroups if other.job != lease.job):
            was_in, is_in = mounts.is_within(source, path), mounts.is_within(target, path)
            foreign = is_in and {d.id for d in lease.devices} - {d.id for d in other.devices}
            if (was_in and not is_in) or (foreign and other.enforced):
                raise BadInputError(
                    f"{what if was_in else target} is in job {other.job}, "
                    f"whose limits job {lease.job} cannot lift"
                )
    while lease.devices and (target := os.path.dirname(target)) != "/":
        if labels.is_spent(target) and not labels.is_written(target):
            raise BadInputError(
                f"{target} has served another job, and denies every accelerator to the cgroups "
                "below it; make a new cgroup"
            )


def _set_up(ledger: Ledger, before: Lease, cgroup: JobCgroup, process: Process | None) -> Lease:
    """Record, make and confine a cgroup, then move the process. A new one is undone on failure."""
    is_new = cgroup not in before.cgroups
    recorded = _with_cgroup(before, cgroup)
    lease = ledger.put(_with_joined(recorded, process))
    try:
        ledger.save()
        tree.make(cgroup.path)
        # Enforce even on an old cgroup: a killed command may have left the cgroup without rules.
        filters.enforce(cgroup, lease.whitelist, ledger.accelerators, lease)
        if not labels.is_written(cgroup.path):
            labels.write(ledger, lease, cgroup)
        if process:
            _raise_limits(lease, process)
            if processes.is_gone(process):
                raise BadInputError(f"pid {process.pid} exited before it could join the job")
            tree.enter(cgroup.path, process.pid)
    except BaseException:
        # The first failure is the one to report.
        ledger.put(recorded)
        with suppress(OSError):
            if is_new and tree.remove(cgroup.path):
                ledger.put(before)
        with suppress(CgdevError):
            ledger.save()
        raise
    return lease


def _with_joined(lease: Lease, process: Process | None) -> Lease:
    if process is None or process in lease.joined:
        return lease
    joined = lease.joined
    return lease._replace(joined=[*joined[:1], *joined[1:][1 - LATEST_JOINED :], process])


def _with_cgroup(lease: Lease, cgroup: JobCgroup) -> Lease:
    """Put the cgroup last in the lease, and prune old ones so that many steps do not grow it."""
    if cgroup in (*lease.cgroups[:1], *lease.cgroups[-1:]):
        return lease
    older = lease.cgroups[1:-LATEST_CGROUPS]
    kept = [each for each in lease.cgroups if each != cgroup and _stays(each, each in older)]
    return lease._replace(cgroups=[*kept, cgroup])


def _stays(cgroup: JobCgroup, is_old: bool) -> bool:
    try:
        if cgroup.exists() and is_old and cgroup.made and not tree.members(cgroup.path):
            tree.remove(cgroup.path)
        return cgroup.exists()
    except (OSError, NodeFaultError):
        return True


def _raise_limits(lease: Lease, process: Process) -> None:
    if lease.rdma:
        processes.unlimit_locked_memory(process.pid)
