"""Derives a card's history events from changes in the stored inventory and in the marks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Optional

from cgdev.model.devices import Device, identities
from cgdev.state.history import Entry, event

# An event's kind, the identity that it is about, and a detail.
Change = tuple[str, str, Optional[str]]


def of_record(before: list[Device], after: list[Device]) -> list[Entry]:
    """A card is not new if it has only now reported its own id, or has no id and has moved."""
    was, now = identities(before), identities(after)
    by_name = {card.name: card for card in before}
    events = []
    for card in (card for card in after if now[card.id] not in was.values()):
        old = by_name.get(card.name)
        is_replaced = old and old.uuid and card.uuid and was[old.id] not in now.values()
        if old and is_replaced:
            events.append(event("replaced", old.name, was[old.id], f"by {now[card.id]}"))
        if not old or card.uuid:
            place = f" at {card.pci}" if card.pci else ""
            events.append(event("first-seen", card.name, now[card.id], card.model + place))
    return events


def of_marks(changes: Iterable[Change], cards: list[Device]) -> list[Entry]:
    known = identities(cards)
    names = {known[card.id]: card.name for card in cards}

    def name(marked: str) -> str:
        return names.get(marked) or names.get(marked.partition("/")[0], marked)

    return [event(kind, name(i), i, detail) for kind, i, detail in changes]
