"""Finds processes that hold a device with no lease, and flags those devices as busy."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from cgdev.context import Context
from cgdev.errors import CgdevError, warn
from cgdev.hardware.inventory import Inventory
from cgdev.model.devices import Device, Request, whole_cards
from cgdev.state.ledger import BusyFlag, Ledger
from cgdev.system import accounts, processes

# A user can open millions of descriptors, and must not be able to stall a hook with them.
SEARCH_SECONDS, GLANCE_SECONDS = 5.0, 0.5


class HolderScan(NamedTuple):
    # The pids that have each device number open.
    holders: dict[int, set[int]]
    # The devices that may need a flag.
    devices: list[Device]
    # The busy flags from before the search. The search can clear only these.
    checked: dict[str, BusyFlag]


def look(
    context: Context, ledger: Ledger, everywhere: bool, scanned: Iterable[Device] = ()
) -> HolderScan:
    """Search every process for open device files, or else only those that the busy flags name.

    The stored inventory has no partitions, so a caller that has `scanned` the devices passes them.
    """
    services: tuple[str, ...] = ()
    cards: list[Device] = []
    with suppress(CgdevError):  # A bad file must not stop a release. Grants report it.
        services, adapters_too = context.config.service_users, context.config.rdma_exclusive
        cards = [card for card in context.recorded() if adapters_too or card.kind != "rdma"]
    exempt = accounts.service_uids(services)
    leased = [device for lease in ledger.leases.values() for device in lease.devices]
    devices = [*cards, *leased, *(device for device in scanned if device.exclusive)]
    if not (devices or ledger.busy):
        return HolderScan({}, [], {})

    pids = {holder.pid for busy in ledger.busy.values() for holder in busy.holders}
    wanted = numbers_of(devices).union(*(busy.numbers for busy in ledger.busy.values()))
    deadline = time.monotonic() + SEARCH_SECONDS
    found = processes.open_devices(wanted, exempt, deadline, None if everywhere else pids)
    # A holder that has gone may have left its descriptor to a child.
    if not everywhere and not all(found.keys() & busy.numbers for busy in ledger.busy.values()):
        found = processes.open_devices(wanted, exempt, deadline)
    finished = time.monotonic() < deadline
    running = numbers_of(device for lease in ledger.active for device in lease.devices)
    if suspects := {number: pids for number, pids in found.items() if number not in running}:
        with suppress(CgdevError):
            found.update(users(context.scan(remember=False), suspects))
    if not finished:
        warn(f"the search for processes that hold a device was cut off after {SEARCH_SECONDS:g} s")
    return HolderScan(found, devices if everywhere else [], ledger.busy if finished else {})


def users(inventory: Inventory, found: dict[int, set[int]]) -> dict[int, set[int]]:
    """The holders, less those that only watch a card, or wait for clients.

    A monitor such as nvtop keeps every card open. Only the vendor can tell it from a job.
    """
    left = dict(found)
    for card in whole_cards(inventory.devices):
        numbers, provider = numbers_of([card]) & found.keys(), inventory.providers[card.family]
        computing = None
        if numbers and card.working and provider.has_quick_health:
            with suppress(Exception):  # If the vendor cannot tell, every holder counts.
                computing = provider.processes(inventory.machine, [card])
        for number in numbers:
            pids = found[number] if computing is None else found[number].intersection(computing)
            left[number] = {pid for pid in pids if not provider.is_helper(pid)}
    return left


def open_files(inventory: Inventory, request: Request) -> frozenset[int]:
    """The numbers of the device files that ordinary users have open, if a count can avoid them."""
    wanted = numbers_of(d for d in inventory.devices if d.exclusive and request.count_of(d.kind))
    if not wanted:
        return frozenset()
    exempt = accounts.service_uids(inventory.config.service_users)
    return frozenset(processes.open_devices(wanted, exempt, time.monotonic() + GLANCE_SECONDS))


def flag(ledger: Ledger, seen: HolderScan) -> None:
    """Bring the busy flags up to date, in a transaction."""
    suspects = {i: old.numbers for i, old in seen.checked.items() if ledger.busy.get(i) == old}
    for identity in suspects:
        del ledger.busy[identity]
    held = [device for device in seen.devices if seen.holders.keys() & numbers_of([device])]
    if held:
        # Partitions share their card's device file, so a sibling's job may rightly have it open.
        leased = numbers_of(device for lease in ledger.leases.values() for device in lease.devices)
        owners = ledger.owners(held)
        suspects.update({d.id: sorted(numbers_of([d]) - leased) for d in held if not owners[d.id]})
    for identity, numbers in suspects.items():
        pids = sorted({pid for number in numbers for pid in seen.holders.get(number, ())})
        alive = [process for process in map(processes.find, pids) if process]
        if alive:
            ledger.busy[identity] = BusyFlag(alive, numbers)


def numbers_of(devices: Iterable[Device]) -> set[int]:
    return {os.makedev(node.major, node.minor) for device in devices for node in device.nodes}
