"""Attributes the faults in the kernel log to cards, and to the jobs that lease those cards.

The log's clock drifts from every other, so its times are not used. Each grant of an accelerator
reads the log first, and the lease records the position. Later faults belong to the job.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from cgdev.context import Context
from cgdev.errors import CgdevError, NodeFaultError, cause_with_path
from cgdev.hardware.providers.messages import READERS
from cgdev.hardware.sysroot import Sysroot
from cgdev.jobs import failed_starts
from cgdev.model import faults
from cgdev.model.devices import Device, Health, identities
from cgdev.model.faults import FAILED_START, Blame, JobFault, Message
from cgdev.state import history
from cgdev.state.lease import Lease
from cgdev.state.ledger import Ledger
from cgdev.system import kmsg, syslog


class Logged(NamedTuple):
    sequence: int
    card: Device
    message: Message
    # The config's setting for this code, or else the message's default.
    blame: Blame


class LogBatch(NamedTuple):
    """The faults that are new in the kernel log. `end` is None if the log was not read."""

    end: int | None = None
    faults: Sequence[Logged] = ()
    # Why some faults may be unknown.
    warning: str | None = None


def read(context: Context, ledger: Ledger) -> LogBatch:
    """Read the log's new faults, without the lock. No scan is made: a failed card can hang one."""
    try:
        return _read(context, ledger.log_position)
    except FileNotFoundError:
        return LogBatch(ledger.log_position or 0)
    except (OSError, CgdevError) as error:
        return LogBatch(
            warning=f"cannot read the kernel's log for faults: {cause_with_path(error)}"
        )


def _read(context: Context, position: int | None) -> LogBatch:
    recorded = context.recorded()
    known = identities(recorded)
    # A message with no PCI function number belongs to the card's first function.
    cards = {
        (card.family, address): card._replace(card_identity=known[card.id])
        for card in sorted(recorded, key=lambda card: card.pci or "", reverse=True)
        if card.pci and card.family in READERS
        for address in (card.pci, card.pci[:-2])
    }
    if not cards:
        return LogBatch()
    log = kmsg.read(Sysroot(context.sysroot).path("/dev/kmsg"), position or 0)
    if position is None:
        # An older release, which read no log, has run jobs here. Skip the faults logged so far.
        return LogBatch(log.end)
    found = []
    for family in {family for family, _ in cards}:
        prefix, reader = READERS[family]
        for sequence, text in log.starting_with(prefix):
            if (message := reader(text)) and (card := cards.get((family, message.address))):
                found.append(Logged(sequence, card, message, message.meaning.blame))
    blames = context.last_valid_config().faults if found else {}
    found = [each._replace(blame=blames.get(each.message.code, each.blame)) for each in found]
    lost = f"{log.lost} records of the kernel's log were overwritten before they were read"
    warning = f"{lost}, so a fault may be unknown" if log.lost and position else None
    return LogBatch(log.end, sorted(found, key=lambda each: each.sequence), warning)


def collect(context: Context, at_once: Container[str] = ()) -> LogBatch:
    """Read the log, record the new faults, and retry the cards that have failed to start.

    With `at_once`, every such card is retried, due or not, and the cards in `at_once` go first.
    """
    ledger = context.ledger()
    batch = read(context, ledger)
    if batch.warning:
        syslog.log(syslog.WARNING, batch.warning)
    needs_start = any(lease.log_start is None for lease in ledger.leases.values())
    if (needs_start and batch.end is not None) or batch.end not in (None, ledger.log_position):
        with context.transaction() as ledger:
            record(context, ledger, batch)
    if trial := _trial(context, ledger, math.inf if at_once else context.now(), at_once):
        # The trial's failed starts are in the log now, and must not count as further faults.
        since = read(context, ledger)
        with context.transaction() as ledger:
            ledger.marks = trial.applied_to(ledger.marks)
            record(context, ledger, since)
    return batch


def _trial(
    context: Context, ledger: Ledger, due_by: float, at_once: Container[str] = ()
) -> failed_starts.Trial | None:
    # While the marks are damaged, no device is handed out anyway.
    with suppress(NodeFaultError):
        urgent = [card for card in ledger.marks.failed_starts() if card in at_once]
        if due := dict.fromkeys([*urgent, *failed_starts.due_by(ledger.marks, due_by)]):
            trial = failed_starts.Trial(context, ledger.marks, [*due])
            return trial if trial.results else None
    return None


def record(context: Context, ledger: Ledger, batch: LogBatch) -> None:
    """`apply` the batch in a transaction, and write its faults to syslog and the history."""
    before = dict(ledger.leases)
    fresh, unowned = apply(ledger, batch)
    for (name, identity, code, blame), count in _counted(fresh).items():
        line = f"fault device={name} id={identity} code={code} blame={blame} count={count}"
        syslog.log(syslog.WARNING, line)
    events = [history.event("fault", *key[:3]) for key in _counted(unowned)]
    # Record a card's fault now: it may lead to a reboot, which loses the job's lease.
    for job, lease in ledger.leases.items():
        for fault in (f for f in lease.faults[len(before[job].faults) :] if f["blame"] != "job"):
            detail = f"{fault['code']} in job {job}" + (f" of {lease.user}" if lease.user else "")
            event = history.event("fault", fault["device"], fault["id"], detail)
            events.append({**event, "uid": lease.uid})
    if kept := context.history():
        kept.add_events(events)


def _counted(some: Iterable[Logged]) -> Counter[tuple[str, str, str, Blame]]:
    return Counter((x.card.name, x.card.card_identity, x.message.code, x.blame) for x in some)


def apply(ledger: Ledger, batch: LogBatch) -> tuple[list[Logged], list[Logged]]:
    """Add the faults to the leases and marks. Return the new faults, and those that hit no job."""
    if batch.end is None:
        return [], []
    # Another command may have read the same records meanwhile.
    position = ledger.log_position or 0
    ledger.log_position = max(position, batch.end)
    fresh = [each for each in batch.faults if each.sequence >= position]
    charged: dict[str, list[JobFault]] = {}
    unowned, now = [], history.stamp()
    repeats = set()
    for each in fresh:
        held = _devices_hit(ledger, each)
        # Each health check, and each run of nvidia-smi, tries a dead card again.
        if not held and each.message.code == FAILED_START and _has_logged_fault(ledger, each.card):
            repeats.add(each.sequence)
            continue
        ledger.count_fault(each.card.identity, each.blame)
        # If several jobs share the device, any of them may have caused the fault.
        blame = "unknown" if each.blame == "job" and len(held) > 1 else each.blame
        for job, device in held.items():
            charged.setdefault(job, []).append(_entry(device, each.message.code, blame, now))
        if not held:
            unowned.append(each)
        if each.blame == "card":
            meaning = each.message.meaning
            health = Health(meaning.level, (each.message.code,), meaning.text)
            # While the marks are damaged, no device is handed out anyway.
            with suppress(NodeFaultError):
                ledger.marks = ledger.marks.after_log(each.card.identity, each.sequence, health)
    for job, entries in charged.items():
        _add(ledger, ledger.leases[job], entries)
    for lease in [lease for lease in ledger.leases.values() if lease.log_start is None]:
        ledger.put(lease._replace(log_start=ledger.log_position))
    return [each for each in fresh if each.sequence not in repeats], unowned


def _has_logged_fault(ledger: Ledger, card: Device) -> bool:
    with suppress(NodeFaultError):
        mark = ledger.marks.logged.get(card.identity)
        return bool(mark and mark.health)
    return False


def _devices_hit(ledger: Ledger, logged: Logged) -> dict[str, Device]:
    """The device that the fault hit in each job. A card's own fault hits all of its partitions."""
    named = logged.message.part if logged.blame != "card" else ""

    def is_hit(device: Device) -> bool:
        is_named = not device.card or f"{device.id}/".startswith(f"{device.card}{named}/")
        return device.is_on_card_of(logged.card) and is_named

    leases = (
        x
        for x in ledger.leases.values()
        if x.log_start is not None and x.log_start <= logged.sequence
    )
    return {lease.job: device for lease in leases for device in lease.devices if is_hit(device)}


def preview(context: Context, retry: bool = True) -> tuple[Ledger, LogBatch]:
    """The ledger as it would be with the log's new faults recorded. Nothing is saved.

    With `retry`, a card whose start has newly failed is tried again, to avoid a false alarm.
    """
    ledger = context.ledger()
    apply(ledger, batch := read(context, ledger))
    if retry and (trial := _trial(context, ledger, 0.0)):
        ledger.marks = trial.applied_to(ledger.marks)
    return ledger, batch


def with_log(
    context: Context, readings: dict[str, Health], retry: bool = True
) -> dict[str, Health]:
    """Add the kernel log's faults to the readings, including faults that are not recorded yet."""
    try:
        return preview(context, retry)[0].marks.with_log(readings)
    except NodeFaultError:
        return readings


def charge(ledger: Ledger, card: Device, health: Health) -> None:
    """Add the fault that a health reading has found to the leases of the card's jobs."""
    ledger.count_fault(card.identity, "card")
    now = history.stamp()
    for lease in list(ledger.leases.values()):
        if device := next((d for d in lease.devices if d.is_on_card_of(card)), None):
            codes = (code.partition("=")[0] for code in health.codes or (health.level,))
            _add(ledger, lease, [_entry(device, code, "card", now) for code in codes])


def _entry(device: Device, code: str, blame: str, now: str) -> JobFault:
    about = {"device": device.name, "id": device.identity}
    return {**about, "code": code, "blame": blame, "count": 1, "time": now}


def _add(ledger: Ledger, lease: Lease, entries: list[JobFault]) -> None:
    ledger.put(lease._replace(faults=faults.merged([*lease.faults, *entries])))
