"""`cgdev reset`: one pass over the node's cards, or one group's reset by hand."""

from __future__ import annotations

import time
from collections.abc import Callable

from cgdev import journal, node
from cgdev.devices import RESTART_LEVELS, Device, Health
from cgdev.errors import BadInputError, BusyError, CgdevError, NodeFaultError
from cgdev.findings import Finding, fault, ok, some, warning
from cgdev.health import decision, groups, readings, reset, service
from cgdev.inventory import Inventory
from cgdev.ledger import Ledger
from cgdev.marks import Marks, Reset
from cgdev.site import Site

# Drains the node for a reason, or for None resumes it. Returns what it did, if anything.
Drain = Callable[[Site, "str | None"], "str | None"]


def by_hand(site: Site, selector: str, dry_run: bool, progress: reset.Progress) -> list[Finding]:
    """It needs no token and no idle time, and works at any level. It ends no job."""
    site.insist_on_control("reset a device")
    inventory = site.scan(thorough=True, remember=not dry_run)
    cards = readings.cards(inventory)
    device = service.select(inventory.devices, selector)[0]
    group = groups.of(inventory, site.config, cards, cards[device.card or device.id])
    planned = reset.GroupReset(site, inventory, group, reset.BY_HAND, progress)
    ledger = site.ledger() if dry_run else node.current_ledger(site)
    obstacle = groups.why_leased(ledger, group) or groups.why_in_use(inventory, site.config, group)
    if obstacle:
        raise BusyError(f"cannot reset {planned.names}: {obstacle}")
    if dry_run:
        return [ok("reset", f"would reset {planned.names}, through {group[0].name}")]
    findings = reset.side_by_side([planned])
    if findings[-1].cause == "reset-put-off":
        raise BusyError(findings[-1].message)
    return findings


def automatic(site: Site, dry_run: bool, drain: Drain, progress: reset.Progress) -> list[Finding]:
    site.insist_on_control("make a pass over the devices")
    inventory = site.scan(remember=not dry_run)
    # A card that has never worked here, or that every job shares, is not cgdev's to take out.
    cards = {
        identity: card
        for identity, card in readings.cards(inventory).items()
        if card.exclusive and (card.state != "unusable" or card.former_paths)
    }
    ledger = site.ledger() if dry_run else node.current_ledger(site)
    seen = _look(site, inventory, ledger, cards)
    planned, _ = decision.decide(ledger.marks, seen, time.time(), site.config.reset_auto)
    # A job that is refused a marked device can take the node down, so the drain comes first.
    findings = [] if dry_run or not planned.faults else _tell(site, drain, planned, cards)

    with site.lock():
        ledger = site.ledger()
        leased = {i for i, card in cards.items() if groups.why_leased(ledger, [card])}
        seen = seen.replace(busy=seen.busy | leased, released=ledger.released)
        before = ledger.marks
        marks, due = decision.decide(before, seen, time.time(), site.config.reset_auto)
        if marks != before and not dry_run:
            site.save_marks(marks)
    findings += _unread(seen, cards)
    findings += _changes(before, marks, cards, logged=not dry_run)

    every = readings.cards(inventory)
    work = [([every[i] for i in group], reset.AUTOMATIC) for group in due]
    work += [(group, reset.SETTLE) for group in _abandoned(marks, every)]
    resets = [reset.GroupReset(site, inventory, group, why, progress) for group, why in work]
    if dry_run:
        findings += [ok("reset", f"would reset {each.names}") for each in resets]
    else:
        findings += reset.side_by_side(resets)
        marks = site.ledger().marks
        if marks.drained and not (marks.faults or marks.resets):
            findings += _tell(site, drain, marks, cards)
    return findings + [service.describe(marks, cards[i]) for i in marks.faults if i in cards]


def _look(
    site: Site, inventory: Inventory, ledger: Ledger, cards: dict[str, Device]
) -> decision.Seen:
    """All that takes time, or a vendor's library, is done here without the lock."""
    marks, every = ledger.marks, readings.cards(inventory)
    health = dict.fromkeys(cards, Health("unknown"))
    health.update(readings.read(inventory, [c for i, c in cards.items() if i not in marks.resets]))
    found: dict[str, decision.Group | str] = {}
    busy: dict[frozenset[str], bool] = {}
    for identity in (i for i in cards if health[i].level in RESTART_LEVELS):
        try:
            group = groups.of(inventory, site.config, every, cards[identity])
        except BadInputError as error:
            found[identity] = str(error)
            continue
        except NodeFaultError:
            continue  # The next pass asks again.
        found[identity] = tuple(member.id for member in group)
        key = frozenset(member.id for member in group)
        if key not in busy and site.config.reset_auto:
            reason = groups.why_leased(ledger, group)
            busy[key] = bool(reason or groups.why_in_use(inventory, site.config, group))
    waiting = [i for i, each in marks.faults.items() if each.awaits_boot and i in cards]
    return decision.Seen(
        health,
        found,
        busy=frozenset(i for key, is_busy in busy.items() if is_busy for i in key),
        released=ledger.released,
        booted=frozenset(i for i in waiting if service.has_booted(inventory, cards[i])),
    )


def _unread(seen: decision.Seen, cards: dict[str, Device]) -> list[Finding]:
    names: dict[str, list[str]] = {}
    for identity, health in seen.health.items():
        if health.level == "unknown" and health.reason:
            names.setdefault(health.reason, []).append(cards[identity].name)
    return [
        warning(
            "incomplete", f"cannot read the health of {some(each)}: {reason}", "nothing changes"
        )
        for reason, each in names.items()
    ]


def _abandoned(marks: Marks, cards: dict[str, Device]) -> list[list[Device]]:
    found: dict[Reset, list[Device]] = {}
    for identity, each in marks.resets.items():
        if identity in cards:
            found.setdefault(each, []).append(cards[identity])
    return [group for each, group in found.items() if not reset.is_under_way(each)]


def _changes(before: Marks, after: Marks, cards: dict[str, Device], logged: bool) -> list[Finding]:
    """Each change is one line in syslog."""
    findings = []
    for identity, card in cards.items():
        old, new = before.faults.get(identity), after.faults.get(identity)
        if old and not new:
            findings.append(ok("recovered", f"{card.name} is healthy again", device=card.name))
            line = findings[-1].message
        elif new and (not old or (old.level, old.operator) != (new.level, new.operator)):
            line = service.describe(after, card).message
        else:
            continue
        if logged:
            journal.log(journal.WARNING, line)
    return findings


def _tell(site: Site, drain: Drain, marks: Marks, cards: dict[str, Device]) -> list[Finding]:
    """Have the scheduler drain the node if there are faults, and else resume it."""
    if site.config.reset_drain is None:
        return []

    def note(drained: bool) -> None:
        with site.lock():
            now = site.ledger().marks
            if now.drained != drained:
                site.save_marks(now.replace(drained=drained))

    names = [
        f"{card.name} {marks.faults[i].level}" for i, card in cards.items() if i in marks.faults
    ]
    try:
        # Noted before a drain and after a resume, so that a kill leaves no drain forgotten.
        if names:
            note(True)
        done = drain(site, some(names) if names else None)
        if not names:
            note(False)
    except CgdevError as error:
        message = f"cannot {'drain' if names else 'resume'} the node: {error}"
        return [(fault if names else warning)("drain", message, "the next pass tries again")]
    if done:
        journal.log(journal.WARNING, done)
    return [ok("drain", done)] if done else []
