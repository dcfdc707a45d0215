"""Grant, join, confine and release: where the inventory, the ledger and the cgroups meet."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from cgdev.cgroups import mounts
from cgdev.config import Config
from cgdev.context import Context
from cgdev.errors import BadInputError, BusyError, CgdevError, warn
from cgdev.hardware.inventory import Inventory
from cgdev.jobs import confine, guard, release
from cgdev.model.devices import Device, Request
from cgdev.plan import environment, placement, policy
from cgdev.state.leases import (
    Lease,
    Ledger,
    check_job_id,
    live_lease,
    name_pids,
)
from cgdev.system import processes
from cgdev.system.processes import Process


class Terms(NamedTuple):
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


def plan(context: Context, job: str, request: Request, terms: Terms) -> Lease:
    """The lease that `grant` would give now. It changes nothing and needs no root."""
    inventory = _inventory_for(context, job, request, None, remember=False)
    if context.cgroup_parent:
        mounts.for_jobs(context.cgroup_parent)
    ledger = context.ledger()
    ledger.leases = {j: old for j, old in ledger.leases.items() if not release.is_finished(old)}
    return _draft(context, inventory, ledger, job, request, terms)


def grant(
    context: Context, job: str, request: Request, terms: Terms, inventory: Inventory | None = None
) -> Lease:
    """Lease all of the request or none. A caller that has just scanned passes its `inventory`."""
    check_job_id(job)
    context.insist_on_control("grant devices")
    inventory = _inventory_for(context, job, request, inventory, remember=True)
    # Even with no process to move yet, a lease that cannot be enforced is not given.
    hierarchy = mounts.for_jobs(context.cgroup_parent)
    process = None if terms.pid is None else _movable(terms.pid)
    release.sweep(context)
    with context.lock():
        ledger = context.ledger()
        earlier = ledger.leases.get(job)
        lease = ledger.leases[job] = _draft(context, inventory, ledger, job, request, terms)
        if earlier:
            confine.reapply(lease)
        try:
            saved = update_guard(context, inventory, ledger)
            if process or (lease.cgroup_parent and not any(c.exists() for c in lease.cgroups)):
                confine.enter(ledger, lease, hierarchy, lease.cgroup_parent, process, saved)
            elif not saved:
                ledger.save()
        except BaseException:
            if not earlier and not lease.cgroups:
                del ledger.leases[job]
                confine.try_to_save(ledger)
                # The first failure is the one to report.
                with suppress(CgdevError):
                    release.narrow_guard(context, ledger)
            raise
    if ledger.guard and lease.devices and lease.uid is None and not _is_roots(process):
        warn(f"the guard refuses ordinary users the devices of job {job}, which has no known user")
    for family in {device.family for device in lease.devices}:
        for complaint in inventory.complaints(family, lease.devices):
            warn(complaint)
    return lease


def join(context: Context, job: str, pid: int, token: str | None = None) -> Lease:
    """Move a process into the job's cgroup, which is made below the process's own if need be."""
    check_job_id(job)
    context.insist_on_control("move a process into a job")
    process = _movable(pid)
    # Until a job has a process, nothing keeps its driver from reloading under other numbers.
    lease = live_lease(context.ledger(), job, token)
    is_first = not lease.cgroups and lease.sysroot == context.sysroot
    inventory = context.scan() if is_first else None
    with context.lock():
        ledger = context.ledger()
        lease = live_lease(ledger, job, token)
        if inventory and not lease.cgroups:
            lease = ledger.leases[job] = refreshed(context.config, inventory, ledger, lease)
            update_guard(context, inventory, ledger)
        parent = context.cgroup_parent or lease.cgroup_parent
        confine.enter(ledger, lease, mounts.for_jobs(parent), parent, process, saved=True)
    return lease


def update_guard(context: Context, inventory: Inventory, ledger: Ledger) -> bool:
    """Under the lock. True if there is a guard to update, and so the ledger has been saved."""
    if not (ledger.guard or context.guard_is_on()):
        return False
    guard.update(context, inventory, ledger)
    return True


def _is_roots(process: Process | None) -> bool:
    return process is not None and processes.owner(process.pid) == 0


def _inventory_for(
    context: Context, job: str, request: Request, inventory: Inventory | None, remember: bool
) -> Inventory:
    check_job_id(job)
    placement.validate(request)
    inventory = inventory or context.scan(remember=remember)
    counts = {"gpu": request.gpus, "npu": request.npus}
    if not placement.knows_names(inventory.devices, request):
        return context.scan(thorough=True, remember=remember)
    named = {device.family for device in placement.named(inventory.devices, request.devices)}
    families = {
        f for f in inventory.skipped if f in named or counts.get(inventory.providers[f].kind)
    }
    # Several partitions must be of one size, which only their full model shows.
    families |= {
        d.family for d in inventory.devices if d.card and d.kind == "gpu" and request.gpus > 1
    }
    return context.scan(thorough=families, remember=remember) if families else inventory


def _draft(
    context: Context, inventory: Inventory, ledger: Ledger, job: str, request: Request, terms: Terms
) -> Lease:
    # In audit mode any job may open any device, so holders keep none out of use.
    devices = ledger.annotate(inventory.devices, with_holders=not context.config.audit)
    named = placement.named(devices, request.devices)
    asked = {**request._asdict(), "devices": sorted(device.id for device in named)}
    keeper = None if terms.keeper is None else _movable(terms.keeper, moved=False)
    earlier = ledger.leases.get(job)
    if earlier:
        _insist_on_repeat(earlier, asked, terms)
        lease = refreshed(context.config, inventory, ledger, earlier)
        return replace(lease, keeper=_keeper(earlier.keeper, keeper))

    shareable = _shareable(ledger, named, terms.scheduler)
    held = placement.choose(devices, request, inventory.providers, shareable)
    if not context.config.rdma_exclusive and (request.nics or any(not d.exclusive for d in named)):
        warn("every job shares the RDMA adapters; to lease them, set exclusive = true in [rdma]")

    rdma = request.rdma or context.config.rdma_enable
    if request.rdma and context.config.rdma_exclusive and not any(d.kind == "rdma" for d in held):
        warn(
            "the job asks for host RDMA, but has no adapter; adapters are leased here, so add nics"
        )
    rules = [
        str(r) for r in policy.whitelist(inventory, held, context.config, terms.withheld).rules
    ]
    token = os.urandom(4).hex()
    return Lease(
        job=job,
        token=token,
        user=terms.user,
        uid=terms.uid,
        request=asked,
        devices=held,
        rules=None if context.config.audit else rules,
        audited=rules if context.config.audit else None,
        policy=context.config.policy,
        pin=f"{context.pin_directory}/cgdev-{token}",
        env=environment.for_job(inventory, held, context.config, rdma),
        indexes=environment.indexes(inventory, held, confined=not context.config.audit),
        rdma=rdma,
        granted=time.time(),
        keeper=keeper,
        scheduler=terms.scheduler,
        sysroot=context.sysroot,
        withheld=list(terms.withheld),
        cgroup_parent=context.cgroup_parent,
    )


def refreshed(config: Config, inventory: Inventory, ledger: Ledger, lease: Lease) -> Lease:
    """The lease with today's node numbers, and the rules that follow from them."""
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
    return replace(
        lease,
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
