"""The end of a lease. A rule change revokes no open descriptor, so only exits free a device."""

from __future__ import annotations

import os
import time

from cgdev import processes
from cgdev.cgroups import tree
from cgdev.errors import BadInputError, BusyError, CgdevError, NodeFaultError, cause_with_path
from cgdev.ledger import BusyMark, JobCgroup, Lease, Ledger, name_pids

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from cgdev.devices import Device
    from cgdev.site import Site

    LeaseTest = Callable[[Lease], bool]

# A GPU driver can take seconds to tear down a killed process.
EXIT_SECONDS = 10.0
# Memory devices, ttys and ptys, which nearly every process has open.
EVERYDAY_MAJORS = (1, 4, 5, 136)


def release(site: Site, job: str, only: LeaseTest | None) -> Lease | None:
    try:
        with site.lock():
            ledger = site.ledger()
            lease = ledger.leases.get(job)
            if lease is None or (only and not only(lease)):
                return None
            pids = _members(lease.cgroups)
            if _holds_caller(lease):
                raise BadInputError(
                    f"cannot release job {job} from inside it, as that would end this process too"
                )
            if not pids and _remove(lease):
                _close(site, ledger, [lease])
                ledger.save()
                return lease
            lease.ending = True
            ledger.save()

        # Other jobs start and end while these processes die.
        _destroy(lease, EXIT_SECONDS)

        with site.lock():
            ledger = site.ledger()
            current = ledger.leases.get(job)
            if current is None or current.token != lease.token:
                return lease
            if _remove(current):
                _close(site, ledger, [current])
                ledger.save()
                return lease
            current.survivors = _members(current.cgroups)
            ledger.save()
    except OSError as error:
        raise NodeFaultError(f"cannot release job {job}: {cause_with_path(error)}") from None
    raise BusyError(
        f"job {job} has ended, but {name_pids(current.survivors)} has not exited; "
        "its devices stay out of use until then"
    )


def is_due(ledger: Ledger) -> bool:
    """Might `reap` change anything? This needs no lock."""
    return bool(ledger.busy) or any(map(_is_over, ledger.leases.values()))


def reap(site: Site, ledger: Ledger, ended: LeaseTest | None = None) -> list[Lease]:
    """Close the leases that are over, recheck the busy marks, and save. The caller holds the lock.

    `ended` is a scheduler's word that a job is gone. Nothing is killed on that word.
    """
    closed, changed = [], False
    for lease in ledger.leases.values():
        if not (_is_over(lease) or (ended and ended(lease))):
            continue
        try:
            if lease.ending and not _holds_caller(lease):
                # Finish a release that was cut short, but wait for no survivor twice.
                _destroy(lease, 0 if lease.survivors else 0.5)
            pids = _members(lease.cgroups)
            if not pids and _remove(lease):
                closed.append(lease)
            elif lease.ending and pids != lease.survivors:
                lease.survivors, changed = pids, True
        except OSError:
            continue  # Unknown means alive.
    changed |= _recheck_marks(site, ledger)
    if closed:
        _close(site, ledger, closed)
    if closed or changed:
        ledger.save()
    return closed


def _is_over(lease: Lease) -> bool:
    return lease.ending or (lease.keeper is not None and processes.is_gone(lease.keeper))


def exists(cgroup: JobCgroup) -> bool:
    try:
        return cgroup.inode in (None, os.stat(cgroup.path).st_ino)
    except FileNotFoundError:
        return False


def _members(cgroups: Iterable[JobCgroup]) -> list[int]:
    return sorted(
        {pid for cgroup in cgroups if exists(cgroup) for pid in tree.members(cgroup.path)}
    )


def _holds_caller(lease: Lease) -> bool:
    return os.getpid() in _members(cgroup for cgroup in lease.cgroups if cgroup.made)


def _destroy(lease: Lease, seconds: float) -> None:
    made = [cgroup.path for cgroup in lease.cgroups if cgroup.made]
    # Kill in all of them before waiting for any.
    for deadline in (0.0, time.monotonic() + seconds):
        made = [path for path in made if not tree.destroy(path, deadline)]


def _remove(lease: Lease) -> bool:
    """Remove the cgroups that cgdev made. True if those are gone and the scheduler's are empty."""
    removed = [tree.remove(cgroup.path) for cgroup in reversed(lease.cgroups) if cgroup.made]
    return all(removed) and not _members(cgroup for cgroup in lease.cgroups if not cgroup.made)


def _close(site: Site, ledger: Ledger, leases: list[Lease]) -> None:
    """Drop the leases, and mark each device that some process still holds with no lease."""
    for lease in leases:
        del ledger.leases[lease.job]
    holders = _open_devices(site)
    leased = _numbers(device for lease in ledger.leases.values() for device in lease.devices)
    if not any(os.major(n) not in EVERYDAY_MAJORS and n not in leased for n in holders):
        return
    devices = {device.id: device for lease in leases for device in lease.devices}
    try:
        found = site.scan(remember=False).devices
        devices.update({device.id: device for device in found if device.exclusive and device.nodes})
    except CgdevError:
        pass  # The released devices' nodes are in their leases.
    owners = ledger.owners(devices.values())
    for identity, device in devices.items():
        # A partition shares its card's node with its siblings, whose jobs hold that rightly.
        numbers = sorted(_numbers([device]) - leased)
        if not owners[identity]:
            _mark(ledger, identity, numbers, holders)


def _recheck_marks(site: Site, ledger: Ledger) -> bool:
    before = dict(ledger.busy)
    everyone = None
    for identity, mark in before.items():
        pids = [holder.pid for holder in mark.holders if not processes.is_gone(holder)]
        holders = _open_devices(site, pids)
        if not holders.keys() & mark.numbers:
            # The holder may have left the descriptor to a child.
            holders = everyone = _open_devices(site) if everyone is None else everyone
        _mark(ledger, identity, mark.numbers, holders)
    return ledger.busy != before


def _mark(ledger: Ledger, identity: str, numbers: list[int], holders: dict[int, set[int]]) -> None:
    pids = sorted({pid for number in numbers for pid in holders.get(number, ())})
    alive = [process for process in map(processes.find, pids) if process]
    if alive:
        ledger.busy[identity] = BusyMark(alive, numbers)
    else:
        ledger.busy.pop(identity, None)


def _numbers(devices: Iterable[Device]) -> set[int]:
    return {os.makedev(node.major, node.minor) for device in devices for node in device.nodes}


def _open_devices(site: Site, pids: list[int] | None = None) -> dict[int, set[int]]:
    try:
        services = site.config.service_users
    except CgdevError:
        services = ()  # That errs towards "busy", and the next grant reports the file.
    return processes.open_devices(processes.service_uids(services), pids)
