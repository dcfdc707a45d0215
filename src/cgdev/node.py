"""Grant, join and confine: the one place where inventory, ledger, whitelist and cgroups meet.

Each step is written to the ledger before it is done in the kernel, and a process is moved last.
So a command that is killed leaves no job half confined, and no cgroup that the ledger lacks.
"""

from __future__ import annotations

import os
import time

from cgdev import cgroups, processes, reaping
from cgdev.cgroups import mounts, tree
from cgdev.devices import Device, Request
from cgdev.errors import BadInputError, BusyError, CgdevError, NodeFaultError, cause_with_path, warn
from cgdev.ledger import JobCgroup, Lease, Ledger, name_pids
from cgdev.processes import Process
from cgdev.records import Record
from cgdev.site import Site
from cgdev.whitelist import Rule, Whitelist

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cgdev.inventory import Inventory

# Torque's server names can be 1,024 characters long.
LONGEST_JOB_ID = 2048


class Terms(Record):
    """Whose a grant is, and what ends it."""

    user: str | None = None
    uid: int | None = None
    # The process to move into the job's cgroup.
    pid: int | None = None
    # The process whose exit ends the lease, once its cgroups are empty.
    keeper: int | None = None
    # A scheduler may name a device that another of its own jobs has. The two then share it.
    scheduler: str | None = None
    # Further majors to refuse: those that the scheduler manages itself.
    withheld: tuple[int, ...] = ()
    # Refuse an id that is in use, even for the same request.
    fresh: bool = False


def check_job_id(job: str) -> None:
    if not isinstance(job, str) or not job:
        fault = "is empty or is not text"
    elif len(job) > LONGEST_JOB_ID:
        fault = f"is longer than {LONGEST_JOB_ID} characters"
    elif "/" in job:
        fault = "has a slash"
    elif not job.strip("."):
        fault = "is only dots"
    elif not job.isprintable():
        fault = "has a control character"
    else:
        return
    raise BadInputError(f"the job id {str(job)[:80]!r} {fault}")


def current_ledger(site: Site) -> Ledger:
    """The ledger for a reader. Root first clears away the leases that are over."""
    ledger = site.ledger()
    if os.geteuid() == 0 and reaping.is_due(ledger):
        try:
            with site.lock():
                reaping.reap(site, site.ledger())
        except CgdevError as error:
            warn(f"jobs that have ended may still be listed: {error}")
        return site.ledger()
    return ledger


def live_lease(ledger: Ledger, job: str, token: str | None = None) -> Lease:
    check_job_id(job)
    lease = ledger.leases.get(job)
    if lease is None or lease.ending or token not in (None, lease.token):
        raise BadInputError(f"job {job} has no lease on this node")
    return lease


def plan(site: Site, job: str, request: Request, terms: Terms) -> Lease:
    """The lease that `grant` would give now. It changes nothing and needs no root."""
    inventory = _inventory_for(site, job, request, None, remember=False)
    return _draft(site, inventory, site.ledger(), job, request, terms)


def grant(
    site: Site, job: str, request: Request, terms: Terms, inventory: Inventory | None = None
) -> Lease:
    """Lease all of the request or none. A caller that has just scanned passes its `inventory`."""
    check_job_id(job)
    site.insist_on_control("grant devices")
    inventory = _inventory_for(site, job, request, inventory, remember=True)
    # Even with no process to move yet, a lease that cannot be enforced is not given.
    hierarchy = _hierarchy(site.cgroup_parent)
    process = None if terms.pid is None else _movable(terms.pid)
    with site.lock():
        ledger = site.ledger()
        reaping.reap(site, ledger)
        earlier = ledger.leases.get(job)
        lease = ledger.leases[job] = _draft(site, inventory, ledger, job, request, terms)
        if earlier:
            _reapply(lease)
        try:
            if process or (lease.cgroup_parent and not any(map(reaping.exists, lease.cgroups))):
                _enter(ledger, lease, hierarchy, lease.cgroup_parent, process, saved=False)
            else:
                ledger.save()
        except BaseException:
            if not earlier and not lease.cgroups:
                del ledger.leases[job]
                _try_to_save(ledger)
            raise
    for family in {device.family for device in lease.devices}:
        for complaint in inventory.complaints(family):
            warn(complaint)
    return lease


def join(site: Site, job: str, pid: int, token: str | None = None) -> Lease:
    """Move a process into the job's cgroup, which is made below the process's own if need be."""
    check_job_id(job)
    site.insist_on_control("move a process into a job")
    process = _movable(pid)
    with site.lock():
        ledger = site.ledger()
        lease = live_lease(ledger, job, token)
        parent = site.cgroup_parent or lease.cgroup_parent
        _enter(ledger, lease, _hierarchy(parent), parent, process, saved=True)
    return lease


def confine(site: Site, job: str, path: str, *, make: bool = False) -> Lease:
    """Enforce a job's lease on its scheduler's cgroup, and move nothing.

    With `make`, a cgroup that the scheduler has not made yet is made for it to adopt.
    """
    site.insist_on_control("confine a job")
    version = mounts.containing(os.path.dirname(path)).version
    known = site.scan().exclusive_nodes() if version == 1 else set()
    with site.lock():
        ledger = site.ledger()
        lease = live_lease(ledger, job)
        # A job of many steps must not grow its lease without end.
        lease.cgroups = [c for c in lease.cgroups if reaping.exists(c)]
        made = any(c.path == path and c.made for c in lease.cgroups)
        if made or (make and not os.path.exists(path)):
            _set_up(ledger, lease, JobCgroup(path, version), None, saved=True)
            return lease
        try:
            cgroup = JobCgroup(path, version, os.stat(path).st_ino)
            if cgroup not in lease.cgroups:
                lease.cgroups = [*lease.cgroups, cgroup]
                ledger.save()
            if lease.rules is not None:
                cgroups.narrow(path, version, _whitelist(lease), known)
        except OSError as error:
            raise NodeFaultError(f"cannot confine job {job}: {cause_with_path(error)}") from None
    return lease


def release(site: Site, job: str, only: reaping.LeaseTest | None = None) -> Lease | None:
    """End a job and return its lease, or None if it has none, or none that `only` accepts."""
    check_job_id(job)
    site.insist_on_control("release a job")
    return reaping.release(site, job, only)


def prepare(site: Site) -> None:
    """Have the lazily made nodes created, and record the inventory."""
    site.insist_on_control("prepare the node")
    inventory = site.scan(remember=False)
    assert inventory.root is not None
    faults = []
    for family, functions in inventory.claimed.items():
        try:
            if functions:
                inventory.providers[family].prepare(inventory.root, functions)
        except (CgdevError, OSError, ValueError) as error:
            faults.append(f"cannot prepare the {family} devices: {cause_with_path(error)}")
    for device in site.scan(thorough=True).devices:
        if not device.working:
            warn(f"{device.name} is {device.state}: {device.reason}")
    if faults:
        raise NodeFaultError("; ".join(faults))


def _inventory_for(
    site: Site, job: str, request: Request, inventory: Inventory | None, remember: bool
) -> Inventory:
    from cgdev import placement

    check_job_id(job)
    placement.validate(request)
    inventory = inventory or site.scan(remember=remember)
    if not placement.knows_names(inventory.devices, request):
        return site.scan(thorough=True, remember=remember)
    return inventory


def _draft(
    site: Site, inventory: Inventory, ledger: Ledger, job: str, request: Request, terms: Terms
) -> Lease:
    from cgdev import environment, placement, policy

    devices = ledger.annotate(inventory.devices)
    named = placement.named(devices, request.devices)
    asked = {**vars(request), "devices": sorted(device.id for device in named)}
    earlier = ledger.leases.get(job)
    if earlier:
        _insist_on_repeat(earlier, asked, terms)
        now = {device.id: device for device in devices if device.working}
        held = [now.get(device.id, device) for device in earlier.devices]
    else:
        shareable = _shareable(ledger, named, terms.scheduler)
        held = placement.choose(devices, request, inventory.providers, shareable)
    if not site.config.rdma_exclusive and (request.nics or any(not d.exclusive for d in named)):
        warn("every job shares the RDMA adapters; to lease them, set exclusive = true in [rdma]")

    rdma = request.rdma or site.config.rdma_enable
    if request.rdma and site.config.rdma_exclusive and not any(d.kind == "rdma" for d in held):
        warn(
            "the job asks for host RDMA, but has no adapter; adapters are leased here, so add nics"
        )
    rules = policy.whitelist(inventory, held, site.config, terms.withheld).rules
    lease = Lease(
        job=job,
        token=os.urandom(4).hex(),
        user=terms.user,
        uid=terms.uid,
        request=asked,
        devices=held,
        rules=None if site.config.audit else [str(rule) for rule in rules],
        env=environment.for_job(inventory, held, site.config, rdma),
        rdma=rdma,
        granted=time.time(),
        keeper=None if terms.keeper is None else _movable(terms.keeper, moved=False),
        scheduler=terms.scheduler,
        cgroup_parent=site.cgroup_parent,
    )
    if earlier is None:
        return lease
    return earlier.replace(
        devices=held,
        # A job that started confined stays so, and one that started in audit mode is left alone.
        rules=earlier.rules and [str(rule) for rule in rules],
        keeper=_keeper(earlier.keeper, lease.keeper),
    )


def _keeper(earlier: Process | None, new: Process | None) -> Process | None:
    return new if new and (earlier is None or processes.is_gone(earlier)) else earlier


def _insist_on_repeat(earlier: Lease, asked: dict[str, object], terms: Terms) -> None:
    if earlier.ending:
        survivors = name_pids(earlier.survivors)
        raise BusyError(f"an earlier job {earlier.job} has ended, but {survivors} has not exited")
    if terms.fresh or (earlier.request, earlier.user) != (asked, terms.user):
        devices = ", ".join(device.name for device in earlier.devices) or "no device"
        user = f" for {earlier.user}" if earlier.user else ""
        raise BadInputError(
            f"job {earlier.job} already has a different lease ({devices}{user}); release it first"
        )


def _shareable(ledger: Ledger, named: list[Device], scheduler: str | None) -> frozenset[str]:
    return frozenset(
        identity
        for identity, leases in ledger.owners(named if scheduler else []).items()
        if leases and all(lease.scheduler == scheduler and not lease.ending for lease in leases)
    )


def _hierarchy(parent: str | None) -> mounts.Hierarchy:
    return mounts.containing(os.path.realpath(parent)) if parent else mounts.default()


def _movable(pid: int, moved: bool = True) -> Process:
    # To cgroup.procs, 0 means the writer. And a release would kill whatever was moved.
    if type(pid) is not int or pid < 1 + moved:
        raise BadInputError(f"pid {pid!r} cannot be a job's process")
    process = processes.find(pid)
    if process is None:
        raise BadInputError(f"no running process has pid {pid}")
    return process


def _enter(
    ledger: Ledger,
    lease: Lease,
    hierarchy: mounts.Hierarchy,
    parent: str | None,
    process: Process | None,
    saved: bool,
) -> None:
    name = tree.name_for(lease.job, lease.token)
    path = f"{os.path.realpath(parent)}/{name}" if parent else ""
    if process:
        try:
            here = hierarchy.cgroup_of(process.pid)
        except processes.GONE:
            raise BadInputError(f"no running process has pid {process.pid}") from None
        for cgroup in lease.cgroups:
            if mounts.is_within(here, cgroup.path) and cgroup.made:
                _set_up(ledger, lease, cgroup, None, saved)
                _raise_limits(lease, process)
                return
        path = path or f"{here}/{name}"
        _insist_on_narrowing(ledger, lease, here, path)
    _set_up(ledger, lease, JobCgroup(path, hierarchy.version), process, saved)


def _insist_on_narrowing(ledger: Ledger, lease: Lease, source: str, target: str) -> None:
    for other in ledger.leases.values():
        for path in (cgroup.path for cgroup in other.cgroups if other is not lease):
            if mounts.is_within(source, path) and not mounts.is_within(target, path):
                raise BadInputError(
                    f"the process is in job {other.job}, and moving it to {target} "
                    "would lift that job's limits"
                )


def _set_up(
    ledger: Ledger, lease: Lease, cgroup: JobCgroup, process: Process | None, saved: bool
) -> None:
    """Record, make and confine a cgroup, then move the process. A new one is undone on failure."""
    earlier = lease.cgroups
    try:
        if cgroup not in earlier:
            lease.cgroups = [*earlier, cgroup]
        if cgroup not in earlier or not saved:
            ledger.save()
        tree.make(cgroup.path)
        # Always, because a command that was killed may have left the cgroup without its rules.
        if lease.rules is not None:
            cgroups.apply(cgroup.path, cgroup.version, _whitelist(lease))
        if process:
            _raise_limits(lease, process)
            if processes.is_gone(process):
                raise BadInputError(f"pid {process.pid} exited before it could join the job")
            tree.enter(cgroup.path, process.pid)
    except BaseException:
        if cgroup not in earlier and _try_to_remove(cgroup):
            lease.cgroups = earlier
            _try_to_save(ledger)
        raise


def _raise_limits(lease: Lease, process: Process) -> None:
    if lease.rdma:
        processes.unlimit_locked_memory(process.pid)


def _reapply(lease: Lease) -> None:
    for cgroup in lease.cgroups:
        if lease.rules is not None and cgroup.made and reaping.exists(cgroup):
            cgroups.apply(cgroup.path, cgroup.version, _whitelist(lease))


def _whitelist(lease: Lease) -> Whitelist:
    try:
        return Whitelist(map(Rule.parse, lease.rules or ()))
    except (ValueError, TypeError) as error:
        raise NodeFaultError(f"the lease of job {lease.job} is damaged: {error}") from None


def _try_to_remove(cgroup: JobCgroup) -> bool:
    try:
        return tree.remove(cgroup.path)
    except OSError:
        return False


def _try_to_save(ledger: Ledger) -> None:
    """While undoing, the first failure is the one to report."""
    try:
        ledger.save()
    except CgdevError:
        pass
