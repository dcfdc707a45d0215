"""`cgdev check`: everything that can be wrong with a node, and the repairs that are safe."""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable, Iterable, Iterator

from cgdev.context import Context
from cgdev.diagnose import drift, hardware, strays
from cgdev.diagnose.drift import REPAIR
from cgdev.errors import BadInputError, CgdevError, NodeFaultError, cause_with_path
from cgdev.hardware.inventory import Inventory
from cgdev.jobs import filters, grant, guard, holders, release
from cgdev.model.devices import counted
from cgdev.model.findings import Finding, fault, ok, some, warning
from cgdev.state.leases import (
    Lease,
    Ledger,
    name_pids,
)
from cgdev.state.leases import recover as recover_ledger

# How long a lease that nothing keeps may wait for its first process.
IDLE_SECONDS = 600

# What the schedulers, which stand below this module, have to add.
Review = Callable[[Context, Ledger], Iterable[Finding]]


def examine(context: Context, review: Review) -> tuple[list[Finding], Inventory, Ledger]:
    """It changes nothing, and asks no vendor's library."""
    context.insist_on_control("check the node")
    resets = context.ledger().marks.resets
    inventory = context.scan(remember=False)
    ledger = context.ledger()
    # A reset that ends during the scan may have hidden its card from it.
    marks = ledger.marks._replace(resets={**resets, **ledger.marks.resets})
    search = strays.Search(context.config, inventory, ledger)

    def of_jobs(ledger: Ledger) -> list[Finding]:
        return [
            *drift.of_filters(inventory, _live(ledger)),
            *_of_guard(context, inventory, ledger),
            *search.judge(ledger),
        ]

    ledger = context.ledger()
    findings = of_jobs(ledger)
    if any(finding.severity == "fault" for finding in findings):
        # A grant that is half done looks like a fault, and a false one would drain the node.
        with context.lock():
            ledger = context.ledger()
            findings = of_jobs(ledger)
    findings += [
        *drift.of_rules(inventory, _live(ledger)),
        *hardware.of_cards(inventory, context.config, marks),
        *hardware.of_nodes(inventory, _live(ledger)),
        *hardware.of_rdma(inventory, context.config, _live(ledger)),
        *filter(None, map(_of_lease, ledger.leases.values())),
        *review(context, ledger),
    ]
    if context.config.audit:
        message = "the mode is audit, so no job is confined"
        findings.append(warning("audit", message, 'set mode = "enforce" when the trial is over'))
    return sorted(findings, key=lambda finding: finding.severity), inventory, ledger


def summary(inventory: Inventory) -> Finding:
    """The same on like nodes whatever their jobs, so that `clush -b` folds it."""
    counts = [counted(count, kind) for kind, count in hardware.cards(inventory).items()]
    return ok("healthy", ", ".join(counts) or "no accelerators")


def _live(ledger: Ledger) -> list[Lease]:
    return [lease for lease in ledger.leases.values() if not lease.ending]


def _of_lease(lease: Lease) -> Finding | None:
    devices = some([device.name for device in lease.devices]) or "no device"
    if release.is_finished(lease):
        message, remedy = f"job {lease.job} is over, but still has its lease on {devices}", REPAIR
    elif lease.ending and lease.survivors:
        message = f"job {lease.job} has ended, but {name_pids(lease.survivors)} has not exited"
        remedy = f"find what it waits for; {devices} stays out of use until then"
    elif _is_idle(lease):
        message = f"job {lease.job} has a lease on {devices}, but no process and nothing to end it"
        remedy = f"if it is over, run cgdev release {shlex.quote(lease.job)}"
    else:
        return None
    return warning("lease-without-job", message, remedy, job=lease.job)


def _is_idle(lease: Lease) -> bool:
    if lease.keeper or lease.scheduler:
        return False
    try:
        was_used = lease.joined or time.time() - lease.granted > IDLE_SECONDS
        return bool(was_used) and not release.members(lease.cgroups)
    except release.UNKNOWN:
        return False


def _of_guard(context: Context, inventory: Inventory, ledger: Ledger) -> Iterator[Finding]:
    wanted = context.guard_is_on()
    if context.state_dir and not (wanted or ledger.guard):
        return  # A guard would be that of the node's real state directory.
    words = guard.WORDS[wanted, guard.condition(ledger)]
    if words not in (guard.ON, guard.OFF):
        yield fault("guard", words, REPAIR if wanted else "run cgdev guard off")
    elif wanted and not context.config.audit and (paths := guard.open_to_all(inventory, ledger)):
        message = f"a driver or the config has changed, so the guard lets anyone open {some(paths)}"
        yield fault("guard", message, REPAIR)


def repair(context: Context, review: Review) -> list[Finding]:
    """Reap, mark what strays hold, and restore the filters. It moves no process.

    It kills only as any sweep does, to finish a release that was cut short.
    """
    context.insist_on_control("repair the node")
    ledger = context.ledger()
    forgotten = {f.job for f in review(context, ledger) if f.cause == "lease-without-job"}
    tokens = {lease.token for lease in ledger.leases.values() if lease.job in forgotten}
    done = [
        ok("repaired", f"ended the lease of job {lease.job}", job=lease.job)
        for lease in release.sweep(context, lambda lease: lease.token in tokens)
    ]
    inventory = context.scan()
    seen = holders.look(context, context.ledger(), everywhere=True, scanned=inventory.devices)
    with context.lock():
        ledger = context.ledger()
        marked = set(ledger.busy)
        holders.mark(ledger, seen)
        for device in inventory.devices:
            if device.id in ledger.busy and device.id not in marked:
                done.append(ok("repaired", f"marked {device.name} as busy", device=device.name))
        outdated = {finding.job for finding in drift.of_rules(inventory, _live(ledger))}
        drifted = {finding.job for finding in drift.of_filters(inventory, _live(ledger))}
        for lease in _live(ledger):
            if lease.job in outdated | drifted:
                done += _restore(context, inventory, ledger, lease, lease.job in outdated)
        unguarded = context.guard_is_on() and any(_of_guard(context, inventory, ledger))
        if not grant.update_guard(context, inventory, ledger):
            ledger.save()
    return done + [ok("repaired", "restored the guard")] * unguarded


def _restore(
    context: Context, inventory: Inventory, ledger: Ledger, lease: Lease, is_outdated: bool
) -> Iterator[Finding]:
    try:
        if is_outdated:
            config = context.config._replace(policy=lease.policy)
            lease = ledger.leases[lease.job] = grant.refreshed(config, inventory, ledger, lease)
            # If the command is killed from here on, the next check sees a changed filter.
            ledger.save()
        for cgroup in lease.cgroups:
            if cgroup.exists():
                filters.install(lease, cgroup, inventory.exclusive_nodes())
    except (CgdevError, OSError) as error:
        message = f"cannot restore the filter of job {lease.job}: {cause_with_path(error)}"
        yield warning("incomplete", message, "end the job", job=lease.job)
    else:
        yield ok("repaired", f"applied the filter of job {lease.job} again", job=lease.job)


def accept(context: Context) -> list[Finding]:
    """Record the hardware as it is now, and name it afresh in the vendors' order."""
    context.insist_on_control("record the hardware")
    record = context.record()
    if record is None:
        raise BadInputError("a sysroot's cards are recorded only with --state-dir")
    inventory = context.scan(thorough=True, remember=False)
    before = {device.id: device for device in inventory.devices}
    inventory.name([])
    after = {device.id: device for device in inventory.devices}
    with context.lock():
        ledger = context.ledger()
        for lease in ledger.leases.values():
            for device in lease.devices:
                if device.id not in after:
                    raise NodeFaultError(
                        f"job {lease.job} has {device.name}, which is gone; release it first"
                    )
            lease.devices = [d.replace(name=after[d.id].name) for d in lease.devices]
        record.save(inventory.record)
        marks, cards = ledger.marks, {device.card_id for device in after.values()}
        if marks.resets.keys() - cards:
            context.save_marks(
                marks._replace(resets={i: r for i, r in marks.resets.items() if i in cards})
            )
        ledger.save()
    done = []
    for identity, old in before.items():
        if identity not in after:
            done.append(ok("accepted", f"forgot {old.name} ({old.pci or old.model})"))
        elif after[identity].name != old.name:
            done.append(ok("accepted", f"{old.name} is now {after[identity].name}"))
    return done


def recover(context: Context) -> list[str]:
    """Restore a damaged ledger, with the leases of the jobs that are running. Says what it did."""
    context.insist_on_control("repair the node")
    with context.lock():
        kept = recover_ledger(context.run_directory)
    return [f"restored the ledger from its twin; the damaged one is {kept}"] if kept else []
