"""`cgdev reset`: a health check of the node's cards, or one group's reset by hand."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext

from cgdev.context import Context
from cgdev.errors import BadInputError, BusyError, CgdevError, NodeFaultError
from cgdev.hardware.inventory import Inventory
from cgdev.health import decision, groups, offline, readings, reset
from cgdev.jobs import faults, release
from cgdev.model.devices import RESTART_LEVELS, Device, Health
from cgdev.model.findings import Finding, fault, ok, warning
from cgdev.state.ledger import Ledger
from cgdev.state.marks import Marks, Reset
from cgdev.system import syslog

# Is told the faulty cards, each with a word for why, and those set offline. Returns what it did.
Drain = Callable[[Context, Mapping[Device, str], list[Device]], list[str]]


def by_hand(
    context: Context, selector: str, dry_run: bool, progress: reset.Progress
) -> list[Finding]:
    """It needs no budget and no idle time, and works at any level. It ends no job."""
    context.require_control("reset a device")
    inventory = context.patient_scan(libraries=True, remember=not dry_run)
    cards = readings.cards(inventory)
    device = offline.select(inventory.devices, selector)[0]
    group = groups.of(inventory, context.config, cards, cards[device.card_identity])
    planned = reset.GroupReset(context, inventory, group, reset.BY_HAND, progress)
    ledger = context.ledger() if dry_run else release.current_ledger(context)
    obstacle = groups.why_taken(ledger, group)
    if dry_run:  # A real reset looks for processes itself.
        obstacle = obstacle or groups.why_in_use(inventory, context.config, group)
    if obstacle:
        raise BusyError(f"cannot reset {planned.names}: {obstacle}")
    if dry_run:
        return [ok("reset", f"would reset {planned.names}, through {group[0].name}")]
    findings = reset.side_by_side([planned])
    if findings[-1].cause == "reset-put-off":
        raise BusyError(findings[-1].message)
    return findings


def automatic(
    context: Context, dry_run: bool, drain: Drain, progress: reset.Progress
) -> list[Finding]:
    context.require_control("check and reset the devices")
    inventory = context.patient_scan(remember=not dry_run)
    # A card that has never worked here, or that all jobs get or none, is not cgdev's to take out.
    every = readings.cards(inventory)
    cards = {
        identity: card
        for identity, card in every.items()
        if card.exclusive and card.is_for_jobs and (card.state != "unusable" or card.has_worked)
    }
    if dry_run:
        ledger, batch = faults.preview(context)
    else:
        # Before the sweep, which would read the log too, and tell no one here of a loss.
        batch = faults.collect(context)
        ledger = release.current_ledger(context)
    seen, obstacles = _look(context, inventory, ledger, cards)
    planned, _ = decision.decide(ledger.marks, seen, context.now(), context.config.reset_auto)
    # A job that is rejected for a marked device can take the node down, so the drain comes first.
    findings = _tell(context, drain, planned, inventory) if _out(planned) and not dry_run else []

    with nullcontext(ledger) if dry_run else context.transaction() as ledger:
        taken = {i for i, card in cards.items() if groups.why_taken(ledger, [card])}
        seen = seen._replace(
            busy=seen.busy | taken, released=groups.released(ledger, cards.values())
        )
        before = ledger.marks
        marks, due = decision.decide(before, seen, context.now(), context.config.reset_auto)
        ledger.marks = marks
        for identity in marks.faults.keys() - before.faults.keys():
            if not seen.health[identity].in_service:
                faults.charge(ledger, cards[identity], seen.health[identity])
    findings += readings.unread(seen.health, cards, "nothing changes")
    if batch.warning:
        findings.append(warning("incomplete", batch.warning, "see the kernel's messages in syslog"))
    findings += _changes(before, marks, cards, logged=not dry_run)

    work = [([every[i] for i in group], reset.AUTOMATIC) for group in due]
    for each, group in _unfinished(marks, every).items():
        if groups.is_under_way(each):
            message = f"{groups.names(group)}: the session of pid {each.worker.pid} is resetting it"
            findings.append(ok("reset", message))
        else:
            work.append((group, reset.SETTLE))
    resets = [reset.GroupReset(context, inventory, group, why, progress) for group, why in work]
    if dry_run:
        findings += [ok("reset", f"would reset {each.names}") for each in resets]
    else:
        findings += reset.side_by_side(resets)
        marks = context.ledger().marks
        if not _out(marks):
            findings += _tell(context, drain, marks, inventory)
    faulty = [cards[i] for i in marks.faults if i in cards]
    return findings + [
        offline.describe(marks, card, obstacles.get(card.identity)) for card in faulty
    ]


def _look(
    context: Context, inventory: Inventory, ledger: Ledger, cards: dict[str, Device]
) -> tuple[decision.Observations, dict[str, str | None]]:
    """What is seen, and what each card's reset waits for. It is slow, and so needs no lock."""
    marks, every = ledger.marks, readings.cards(inventory)
    health = dict.fromkeys(cards, Health("unknown"))
    health.update(readings.read(inventory, [c for i, c in cards.items() if i not in marks.resets]))
    found: dict[str, decision.Group | str] = {}
    busy: dict[frozenset[str], str | None] = {}
    obstacles: dict[str, str | None] = {}
    for identity in (i for i, h in marks.with_log(health).items() if h.level in RESTART_LEVELS):
        try:
            group = groups.of(inventory, context.config, every, cards[identity])
        except BadInputError as error:
            found[identity] = str(error)
            continue
        except NodeFaultError as error:
            obstacles[identity] = str(error)  # The next health check asks again.
            continue
        if strangers := [member for member in group if member.identity not in cards]:
            found[identity] = (
                f"{groups.names(strangers)}, in its reset group, does not work or is excluded"
            )
            continue
        found[identity] = tuple(member.identity for member in group)
        key = frozenset(member.identity for member in group)
        if key not in busy and context.config.reset_auto:
            reason = groups.why_taken(ledger, group)
            busy[key] = reason or groups.why_in_use(inventory, context.config, group)
        obstacles[identity] = busy.get(key)
    waiting = [i for i, each in marks.faults.items() if each.awaits_boot and i in cards]
    seen = decision.Observations(
        health,
        found,
        busy=frozenset(i for key, reason in busy.items() if reason for i in key),
        released=groups.released(ledger, cards.values()),
        booted=frozenset(i for i in waiting if offline.has_booted(inventory, cards[i])),
    )
    return seen, obstacles


def _unfinished(marks: Marks, cards: dict[str, Device]) -> dict[Reset, list[Device]]:
    found: dict[Reset, list[Device]] = {}
    for identity, each in marks.resets.items():
        if identity in cards:
            found.setdefault(each, []).append(cards[identity])
    return found


def _changes(before: Marks, after: Marks, cards: dict[str, Device], logged: bool) -> list[Finding]:
    """Each change is one line in syslog."""
    findings = []
    for identity, card in cards.items():
        old, new = before.faults.get(identity), after.faults.get(identity)
        if old and not new:
            findings.append(ok("recovered", f"{card.name} is healthy again", device=card.name))
            line = findings[-1].message
        elif new and (
            not old or (old.level, old.needs_operator) != (new.level, new.needs_operator)
        ):
            line = offline.describe(after, card).message
        else:
            continue
        if logged:
            syslog.log(syslog.WARNING, line)
    return findings


def _out(marks: Marks) -> dict[str, str]:
    """The cards that call for a drain, each with a word for why."""
    levels = {identity: each.level for identity, each in marks.faults.items()}
    return {**dict.fromkeys(marks.resets, "resetting"), **levels}


def out_of_service(marks: Marks, inventory: Inventory) -> tuple[dict[Device, str], list[Device]]:
    """What a `Drain` is told."""
    cards, out = readings.cards(inventory), _out(marks)
    faulty = {card: out[identity] for identity, card in cards.items() if identity in out}
    return faulty, [card for identity, card in cards.items() if identity in marks.offline]


def _tell(context: Context, drain: Drain, marks: Marks, inventory: Inventory) -> list[Finding]:
    """Have the scheduler drain what is out of service, and resume what is not."""
    # With no record, the cards are another machine's and say nothing of this node.
    if context.config.reset_drain is None or context.record() is None:
        return []
    faulty, set_offline = out_of_service(marks, inventory)
    try:
        done = drain(context, faulty, set_offline)
    except CgdevError as error:
        message = f"cannot {'drain' if faulty else 'resume'} the node: {error}"
        remedy = "the next health check tries again"
        return [(fault if faulty else warning)("drain", message, remedy)]
    for line in done:
        syslog.log(syslog.WARNING, line)
    return [ok("drain", line) for line in done]
