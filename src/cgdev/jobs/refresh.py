"""Brings a lease up to today's device numbers, which change when a driver reloads."""

from __future__ import annotations

from cgdev.config import Config
from cgdev.errors import BusyError
from cgdev.hardware import roles
from cgdev.hardware.inventory import Inventory
from cgdev.model.devices import Device, DeviceNode, file_numbers
from cgdev.model.whitelist import Rule
from cgdev.plan import policy
from cgdev.state.lease import Lease
from cgdev.state.ledger import Ledger


def devices(inventory: Inventory, lease: Lease) -> list[Device]:
    return [_current_device(inventory, device) for device in lease.devices]


def _current_device(inventory: Inventory, old: Device) -> Device:
    now = inventory.current(old)
    if now and now.working and not now.is_silent:
        # The vendor's index stays as granted: it is what the job's scheduler knows the device by.
        return now._replace(vendor_index=old.vendor_index, uuid=now.uuid or old.uuid)
    # A running job keeps its device files while the driver gives no answer, except for any file
    # whose number now belongs to another device.
    is_answered = now is not None and not (now.is_silent or inventory.has_failed(now.family))
    elsewhere = (other for other in inventory.devices if not other.is_on_card_of(old))
    others = file_numbers(other for other in elsewhere if not inventory.has_failed(other.family))
    own_majors = inventory.majors.get(old.family, set())

    def is_own(node: DeviceNode) -> bool:
        is_foreign = node.major in inventory.withheld - own_majors
        return not is_foreign and (node.major, node.minor) not in others

    nodes = now.nodes if now and now.nodes and is_answered else tuple(filter(is_own, old.nodes))
    return inventory.follow(old)._replace(nodes=nodes)


def still_shared(inventory: Inventory, lease: Lease) -> list[Device]:
    """The adapters that all jobs shared when this one began, and that have been excluded since."""
    return [
        device
        for device in inventory.devices
        if device.role == "excluded" and device.kind == "rdma"
        if not inventory.config.rdma_exclusive
        if not any(roles.is_named(device, entry) for entry in _exclude(lease))
    ]


def _exclude(lease: Lease) -> tuple[str, ...]:
    return tuple((lease.settings or {}).get("exclude", ()))


def lease_now(config: Config, inventory: Inventory, lease: Lease) -> Lease:
    held = devices(inventory, lease)
    config = config._replace(exclude=_exclude(lease))
    extra = [*policy.extra_rules(inventory, *lease.extras), *_unlisted_rules(inventory, lease)]
    whitelist = policy.whitelist(inventory, held + still_shared(inventory, lease), config, extra)
    rules = [str(rule) for rule in whitelist.rules]
    # The job keeps the mode that it began in, whatever the config says now.
    settings = config._replace(mode=lease.mode).for_lease()
    nodes = (node for device in held for node in device.nodes)
    gained = [n.path for n in nodes if not lease.whitelist.access("c", n.major, n.minor)]
    ids = {old.id: new.id for old, new in zip(lease.devices, held)}
    cannot_widen = lease.enforced and any(c.version == 1 and not c.made for c in lease.cgroups)
    return lease._replace(
        devices=held,
        request={
            **lease.request,
            "devices": sorted(ids.get(i, i) for i in lease.request["devices"]),
        },
        indexes={ids.get(i, i): index for i, index in lease.indexes.items()},
        rules=lease.rules and rules,
        audited=lease.audited and rules,
        policy=config.policy,
        settings=None if lease.is_format_1 else settings,
        out_of_reach=sorted({*lease.out_of_reach, *gained}) if cannot_widen else (),
    )


def _unlisted_rules(inventory: Inventory, lease: Lease) -> list[Rule]:
    """The job's rules for control files that the scan lacks because their provider has failed."""
    if not any(inventory.has_failed(device.family) for device in lease.devices):
        return []
    told = [
        majors for family, majors in inventory.majors.items() if not inventory.has_failed(family)
    ]
    majors = set().union(*told)
    files = inventory.exclusive_files() | file_numbers(lease.devices)
    singles = (rule for rule in lease.whitelist.rules if rule.minor is not None)
    return [r for r in singles if r.first not in majors and (r.first, r.minor) not in files]


def for_job(config: Config, inventory: Inventory, ledger: Ledger, lease: Lease) -> Lease:
    """As `lease_now`, but fail if another job's filter allows one of this job's devices."""
    lease = lease_now(config, inventory, lease)
    # A job with no cgroup has no filter yet. Its first filter will use the current numbers.
    ignored = {lease.job, *(other.job for other in ledger.leases.values() if not other.cgroups)}
    if clashes := ledger.clashes(lease.devices, ignored):
        reason = next(iter(clashes.values()))
        raise BusyError(f"cannot confine job {lease.job} to its devices: {reason}")
    return lease
