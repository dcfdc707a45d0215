"""What a brief reading of the cards' health adds to `check`."""

from __future__ import annotations

from collections.abc import Iterator

from cgdev.context import Context
from cgdev.errors import some
from cgdev.hardware.inventory import Inventory
from cgdev.health import decision, readings
from cgdev.jobs import faults
from cgdev.model.findings import Finding, fault, warning
from cgdev.state.marks import Marks

TAKE_OUT = "run cgdev reset --auto, which keeps it from new jobs, and enable cgdev-health.timer"


def check(context: Context, inventory: Inventory, marks: Marks) -> Iterator[Finding]:
    """A card that is broken, or out of service, has its finding already."""
    cards = {
        identity: card
        for identity, card in readings.cards(inventory).items()
        if marks.applied_to(card).in_service or (card.is_silent and not card.working)
    }
    advice: dict[str, list[str]] = {}
    read = faults.with_log(context, readings.read(inventory, list(cards.values())))
    for identity, health in read.items():
        card = cards[identity]
        message = f"{card.name} is {health.level}: {health.summary}"
        if health.level == "unknown" and health.message:
            continue
        if health.level == "healthy" and health.message:
            advice.setdefault(health.message, []).append(card.name)
        elif health.level in ("healthy", "not-handled") or decision.is_waived(
            marks, identity, health
        ):
            continue
        elif health.in_service or not card.exclusive:
            yield warning("card-unhealthy", message, "see cgdev health", device=card.name)
        else:
            yield fault("card-unhealthy", message, TAKE_OUT, device=card.name)
    yield from readings.unread(read, cards, "cgdev health waits longer")
    for text, names in advice.items():
        what, _, remedy = text.rpartition("; ")
        yield warning("card-setting", f"on {some(names)}, {what}", remedy)
