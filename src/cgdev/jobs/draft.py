"""Works out a lease from a request, the hardware and the ledger. It changes nothing."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cgdev.config import Config
from cgdev.context import Context
from cgdev.errors import BadInputError, BusyError, NodeFaultError, warn
from cgdev.hardware.inventory import Inventory
from cgdev.model.devices import Device, Request
from cgdev.plan import environment, placement, policy
from cgdev.state.lease import Lease, check_job_id
from cgdev.state.ledger import Ledger, name_pids
from cgdev.system import processes
from cgdev.system.processes import Process


class GrantOptions(NamedTuple):
    """Whose a lease is, and what ends it."""

    user: str | None = None
    uid: int | None = None
    # The process to move into the job's cgroup.
    pid: int | None = None
    # The process whose exit ends the lease, once its cgroups are empty.
    keeper: int | None = None
    # Reject an id that is in use, even for the same request.
    fresh: bool = False
    # The job began in this mode, whatever the config says by now.
    mode: str | None = None
    # Does the scheduler mean this job to share the device with another of its leases?
    may_share: Callable[[Device, Lease], bool] = lambda device, other: False
    # These three go into the lease as they are.
    scheduler: str | None = None
    job_variables: Mapping[str, str] = {}
    notes: Mapping[str, Any] = {}


def inventory_for(
    context: Context, job: str, request: Request, inventory: Inventory | None, remember: bool
) -> Inventory:
    """The quick scan, unless the request needs what only a vendor's library can tell."""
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


def draft(
    context: Context,
    inventory: Inventory,
    ledger: Ledger,
    job: str,
    request: Request,
    options: GrantOptions,
) -> Lease:
    config = context.config._replace(mode=options.mode or context.config.mode)
    # In audit mode any job may open any device, so holders keep none out of use.
    devices = ledger.annotate(inventory.devices, with_holders=not config.audit)
    named = placement.named(devices, request.devices)
    asked = {**request._asdict(), "devices": sorted(device.id for device in named)}
    keeper = None if options.keeper is None else process_of(options.keeper, lowest=1)
    if earlier := ledger.leases.get(job):
        _require_repeat(earlier, asked, options)
        if earlier.keeper and not (keeper and processes.is_gone(earlier.keeper)):
            keeper = earlier.keeper
        return refreshed(config, inventory, ledger, earlier)._replace(keeper=keeper)

    held = placement.choose(
        devices, request, inventory.providers, _shareable(ledger, named, options)
    )
    if not config.rdma_exclusive and (request.nics or any(not d.exclusive for d in named)):
        warn("every job shares the RDMA adapters; to lease them, set exclusive = true in [rdma]")
    if request.rdma and config.rdma_exclusive and not any(d.kind == "rdma" for d in held):
        warn(
            "the job asks for host RDMA, but has no adapter; adapters are leased here, so add nics"
        )
    rdma = request.rdma or config.rdma_enable
    rules = [str(rule) for rule in policy.whitelist(inventory, held, config).rules]
    token = os.urandom(4).hex()
    return Lease(
        token=token,
        job=job,
        user=options.user,
        uid=options.uid,
        request=asked,
        devices=held,
        rules=None if config.audit else rules,
        audited=rules if config.audit else None,
        policy=config.policy,
        settings=config.for_lease(),
        pin=f"{context.pin_directory}/cgdev-{token}",
        env=environment.for_job(inventory, held, config, rdma),
        rdma_env=environment.for_job(inventory, held, config, True) if options.scheduler else None,
        indexes=environment.indexes(inventory, held, confined=not config.audit),
        rdma=rdma,
        granted=context.now(),
        keeper=keeper,
        scheduler=options.scheduler,
        job_variables=dict(options.job_variables),
        notes=dict(options.notes),
        sysroot=context.sysroot,
        cgroup_parent=context.cgroup_parent,
    )


def refreshed(config: Config, inventory: Inventory, ledger: Ledger, lease: Lease) -> Lease:
    """The lease with today's device numbers, and the rules that follow from them."""
    now = {device.id: device for device in inventory.devices}
    held = [now.get(device.id) for device in lease.devices]
    # What a driver cannot tell at the moment is no reason to take it from a running job.
    if any(device is None or device.state == "unusable" for device in held):
        return lease
    # The vendor's index stays as granted: it is what the job's scheduler knows the device by.
    devices = [now[old.id]._replace(vendor_index=old.vendor_index) for old in lease.devices]
    if clashes := ledger.clashes(devices, ignored=lease.job):
        reason = next(iter(clashes.values()))
        raise BusyError(f"cannot confine job {lease.job} to its devices: {reason}")
    rules = [str(rule) for rule in policy.whitelist(inventory, devices, config).rules]
    # A job that began confined stays so, and one that began in audit mode is left alone.
    settings = config._replace(mode="enforce" if lease.enforced else "audit").for_lease()
    return lease._replace(
        devices=devices,
        rules=lease.rules and rules,
        audited=lease.audited and rules,
        policy=config.policy,
        settings=None if lease.settings is None else settings,
    )


def _require_repeat(earlier: Lease, asked: dict[str, object], options: GrantOptions) -> None:
    if earlier.ending:
        survivors = name_pids(earlier.survivors)
        raise BusyError(f"an earlier job {earlier.job} has ended, but {survivors} has not exited")
    is_same = (earlier.request, earlier.user) == (asked, options.user)
    if options.fresh or not is_same or options.scheduler not in (None, earlier.scheduler):
        devices = ", ".join(device.name for device in earlier.devices) or "no device"
        user = f" for {earlier.user}" if earlier.user else ""
        # A scheduler chooses the id, so its job is not to blame.
        raise (NodeFaultError if options.scheduler else BadInputError)(
            f"job {earlier.job} already has a different lease ({devices}{user}); release it first"
        )


def _shareable(ledger: Ledger, named: list[Device], options: GrantOptions) -> frozenset[str]:
    def agrees(device: Device, other: Lease) -> bool:
        is_peer = other.scheduler == options.scheduler and not other.ending
        return is_peer and options.may_share(device, other)

    owners = ledger.owners(named)
    owned = (device for device in named if owners.get(device.id))
    return frozenset(d.id for d in owned if all(agrees(d, other) for other in owners[d.id]))


def process_of(pid: int, lowest: int = 2) -> Process:
    # To cgroup.procs, 0 means the writer. And a release would kill pid 1, if that was moved.
    if type(pid) is not int or pid < lowest:
        raise BadInputError(f"pid {pid!r} cannot be a job's process")
    process = processes.find(pid)
    if process is None:
        raise BadInputError(f"no running process has pid {pid}")
    return process
