"""Grant, join, confine and release: where the inventory, the ledger and the cgroups meet."""

from __future__ import annotations

import os
import time

from cgdev import confinement, filters, processes, reaping
from cgdev.cgroups import mounts
from cgdev.devices import Device, Request
from cgdev.errors import BadInputError, BusyError, CgdevError, NodeFaultError, cause_with_path, warn
from cgdev.ledger import JobCgroup, Lease, Ledger, name_pids
from cgdev.ledger import recover as recover_ledger
from cgdev.processes import Process
from cgdev.records import Record
from cgdev.site import Site

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cgdev.config import Config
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
    if os.geteuid() == 0 and not site.is_elsewhere:
        site.ledger()  # A damaged file is an error, and no mere warning.
        try:
            reaping.sweep(site)
        except CgdevError as error:
            warn(f"jobs that have ended may still be listed: {error}")
    return site.ledger()


def live_lease(ledger: Ledger, job: str, token: str | None = None) -> Lease:
    check_job_id(job)
    lease = ledger.leases.get(job)
    if lease is None or lease.ending or token not in (None, lease.token):
        raise BadInputError(f"job {job} has no lease on this node")
    return lease


def plan(site: Site, job: str, request: Request, terms: Terms) -> Lease:
    """The lease that `grant` would give now. It changes nothing and needs no root."""
    inventory = _inventory_for(site, job, request, None, remember=False)
    if site.cgroup_parent:
        mounts.for_jobs(site.cgroup_parent)
    ledger = site.ledger()
    ledger.leases = {j: old for j, old in ledger.leases.items() if not reaping.is_finished(old)}
    return _draft(site, inventory, ledger, job, request, terms)


def grant(
    site: Site, job: str, request: Request, terms: Terms, inventory: Inventory | None = None
) -> Lease:
    """Lease all of the request or none. A caller that has just scanned passes its `inventory`."""
    check_job_id(job)
    site.insist_on_control("grant devices")
    inventory = _inventory_for(site, job, request, inventory, remember=True)
    # Even with no process to move yet, a lease that cannot be enforced is not given.
    hierarchy = mounts.for_jobs(site.cgroup_parent)
    process = None if terms.pid is None else _movable(terms.pid)
    reaping.sweep(site)
    with site.lock():
        ledger = site.ledger()
        earlier = ledger.leases.get(job)
        lease = ledger.leases[job] = _draft(site, inventory, ledger, job, request, terms)
        if earlier:
            confinement.reapply(lease)
        try:
            saved = update_guard(site, inventory, ledger)
            if process or (lease.cgroup_parent and not any(c.exists() for c in lease.cgroups)):
                confinement.enter(ledger, lease, hierarchy, lease.cgroup_parent, process, saved)
            elif not saved:
                ledger.save()
        except BaseException:
            if not earlier and not lease.cgroups:
                del ledger.leases[job]
                confinement.try_to_save(ledger)
                try:
                    reaping.narrow_guard(site, ledger)
                except CgdevError:
                    pass  # The first failure is the one to report.
            raise
    if ledger.guard and lease.devices and lease.uid is None and not _is_roots(process):
        warn(f"the guard refuses ordinary users the devices of job {job}, which has no known user")
    for family in {device.family for device in lease.devices}:
        for complaint in inventory.complaints(family, lease.devices):
            warn(complaint)
    return lease


def join(site: Site, job: str, pid: int, token: str | None = None) -> Lease:
    """Move a process into the job's cgroup, which is made below the process's own if need be."""
    check_job_id(job)
    site.insist_on_control("move a process into a job")
    process = _movable(pid)
    # Until a job has a process, nothing keeps its driver from reloading under other numbers.
    lease = live_lease(site.ledger(), job, token)
    is_first = not lease.cgroups and lease.sysroot == site.sysroot
    inventory = site.scan() if is_first else None
    with site.lock():
        ledger = site.ledger()
        lease = live_lease(ledger, job, token)
        if inventory and not lease.cgroups:
            lease = ledger.leases[job] = refreshed(site.config, inventory, ledger, lease)
            update_guard(site, inventory, ledger)
        parent = site.cgroup_parent or lease.cgroup_parent
        confinement.enter(ledger, lease, mounts.for_jobs(parent), parent, process, saved=True)
    return lease


def confine(site: Site, job: str, path: str, *, make: bool = False) -> Lease:
    """Enforce a job's lease on its scheduler's cgroup, and move nothing.

    With `make`, a cgroup that the scheduler has not made yet is made for it to adopt.
    """
    site.insist_on_control("confine a job")
    hierarchy = mounts.containing(os.path.dirname(path))
    version = hierarchy.version
    known = site.scan().exclusive_nodes() if version == 1 else set()
    with site.lock():
        ledger = site.ledger()
        lease = live_lease(ledger, job)
        # A job of many steps must not grow its lease without end.
        lease.cgroups = [c for c in lease.cgroups if c.exists()]
        made = any(c.path == path and c.made for c in lease.cgroups)
        if made or (make and not os.path.exists(path)):
            confinement.set_up(
                ledger, lease, JobCgroup(path, version, hierarchy.identity()), None, saved=True
            )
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


def release(site: Site, job: str, only: reaping.LeaseTest | None = None) -> Lease | None:
    """End a job and return its lease, or None if it has none, or none that `only` accepts."""
    check_job_id(job)
    site.insist_on_control("release a job")
    return reaping.release(site, job, only)


def recover(site: Site) -> list[str]:
    """Restore a damaged ledger, with the leases of the jobs that are running. Says what it did."""
    site.insist_on_control("repair the node")
    with site.lock():
        kept = recover_ledger(site.run_directory)
    return [f"restored the ledger from its twin; the damaged one is {kept}"] if kept else []


def prepare(site: Site) -> None:
    """Have the lazily made nodes created, record the inventory, and put the guard back."""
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
    inventory = site.scan(thorough=True)
    with site.lock():
        update_guard(site, inventory, site.ledger())
    for device in inventory.devices:
        if not device.working:
            warn(f"{device.name} is {device.state}: {device.reason}")
    if faults:
        raise NodeFaultError("; ".join(faults))


def update_guard(site: Site, inventory: Inventory, ledger: Ledger) -> bool:
    """Under the lock. True if there is a guard to update, and so the ledger has been saved."""
    if not (ledger.guard or site.guard_is_on()):
        return False
    from cgdev import guard

    guard.update(site, inventory, ledger)
    return True


def _is_roots(process: Process | None) -> bool:
    return process is not None and processes.owner(process.pid) == 0


def _inventory_for(
    site: Site, job: str, request: Request, inventory: Inventory | None, remember: bool
) -> Inventory:
    from cgdev import placement

    check_job_id(job)
    placement.validate(request)
    inventory = inventory or site.scan(remember=remember)
    counts = {"gpu": request.gpus, "npu": request.npus}
    if not placement.knows_names(inventory.devices, request):
        return site.scan(thorough=True, remember=remember)
    named = {device.family for device in placement.named(inventory.devices, request.devices)}
    families = {
        f for f in inventory.skipped if f in named or counts.get(inventory.providers[f].kind)
    }
    # Several partitions must be of one size, which only their full model shows.
    families |= {
        d.family for d in inventory.devices if d.card and d.kind == "gpu" and request.gpus > 1
    }
    return site.scan(thorough=families, remember=remember) if families else inventory


def _draft(
    site: Site, inventory: Inventory, ledger: Ledger, job: str, request: Request, terms: Terms
) -> Lease:
    from cgdev import environment, placement, policy

    # In audit mode any job may open any device, so holders keep none out of use.
    devices = ledger.annotate(inventory.devices, with_holders=not site.config.audit)
    named = placement.named(devices, request.devices)
    asked = {**vars(request), "devices": sorted(device.id for device in named)}
    keeper = None if terms.keeper is None else _movable(terms.keeper, moved=False)
    earlier = ledger.leases.get(job)
    if earlier:
        _insist_on_repeat(earlier, asked, terms)
        lease = refreshed(site.config, inventory, ledger, earlier)
        return lease.replace(keeper=_keeper(earlier.keeper, keeper))

    shareable = _shareable(ledger, named, terms.scheduler)
    held = placement.choose(devices, request, inventory.providers, shareable)
    if not site.config.rdma_exclusive and (request.nics or any(not d.exclusive for d in named)):
        warn("every job shares the RDMA adapters; to lease them, set exclusive = true in [rdma]")

    rdma = request.rdma or site.config.rdma_enable
    if request.rdma and site.config.rdma_exclusive and not any(d.kind == "rdma" for d in held):
        warn(
            "the job asks for host RDMA, but has no adapter; adapters are leased here, so add nics"
        )
    rules = [str(r) for r in policy.whitelist(inventory, held, site.config, terms.withheld).rules]
    token = os.urandom(4).hex()
    return Lease(
        job=job,
        token=token,
        user=terms.user,
        uid=terms.uid,
        request=asked,
        devices=held,
        rules=None if site.config.audit else rules,
        audited=rules if site.config.audit else None,
        policy=site.config.policy,
        pin=f"{site.pin_directory}/cgdev-{token}",
        env=environment.for_job(inventory, held, site.config, rdma),
        indexes=environment.indexes(inventory, held, confined=not site.config.audit),
        rdma=rdma,
        granted=time.time(),
        keeper=keeper,
        scheduler=terms.scheduler,
        sysroot=site.sysroot,
        withheld=list(terms.withheld),
        cgroup_parent=site.cgroup_parent,
    )


def refreshed(config: Config, inventory: Inventory, ledger: Ledger, lease: Lease) -> Lease:
    """The lease with today's node numbers, and the rules that follow from them."""
    from cgdev import policy

    now = {device.id: device for device in inventory.devices}
    held = [now.get(device.id) for device in lease.devices]
    # What a driver cannot tell at the moment is no reason to take it from a running job.
    if any(device is None or device.state == "unusable" for device in held):
        return lease
    # The vendor's index stays as granted: it is what the job's scheduler knows the device by.
    devices = [now[old.id].replace(vendor_index=old.vendor_index) for old in lease.devices]
    for reason in ledger.clashes(devices, ignored=lease.job).values():
        raise BusyError(f"cannot confine job {lease.job} to its devices: {reason}")
    rules = [str(r) for r in policy.whitelist(inventory, devices, config, lease.withheld).rules]
    # A job that started confined stays so, and one that started in audit mode is left alone.
    return lease.replace(
        devices=devices,
        rules=lease.rules and rules,
        audited=lease.audited and rules,
        policy=config.policy,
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


def _movable(pid: int, moved: bool = True) -> Process:
    # To cgroup.procs, 0 means the writer. And a release would kill whatever was moved.
    if type(pid) is not int or pid < 1 + moved:
        raise BadInputError(f"pid {pid!r} cannot be a job's process")
    process = processes.find(pid)
    if process is None:
        raise BadInputError(f"no running process has pid {pid}")
    return process
