"""The direct links between cards, such as NVLink, and the hives that they make."""

from __future__ import annotations

from cgdev.model.devices import Device


def are_linked(one: Device, other: Device, cards: set[str | None]) -> bool:
    """Are two cards linked directly or by a switch? A link's end outside `cards` is a switch."""
    mine, theirs = set(one.notes.get("links", ())), set(other.notes.get("links", ()))
    return other.pci in mine or one.pci in theirs or bool(mine & theirs - cards)


def with_hives(devices: list[Device]) -> list[Device]:
    """Group cards into hives, in which every pair is linked. A partial mesh gives several."""
    cards = {device.pci for device in devices}
    hives: list[list[Device]] = []
    for device in (d for d in devices if d.notes.get("links") and not d.card):
        fitting = (h for h in hives if all(are_linked(device, other, cards) for other in h))
        if hive := next(fitting, None):
            hive.append(device)
        else:
            hives.append([device])
    names = {device.id: hive[0].id for hive in hives if hive[1:] for device in hive}
    return [d._replace(hive=names[d.id]) if d.id in names else d for d in devices]


def connected(card: Device, others: list[Device]) -> list[Device]:
    """The card, followed by every card that its links reach in any number of steps."""
    found, cards = [card], {other.pci for other in others}
    for each in found:
        found += [o for o in others if o not in found and are_linked(each, o, cards)]
    return found
