"""Which Ascend chips can work together, board by board. Positions are physical ids."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import combinations

from cgdev.model.devices import Device, PlacementRule, Pool, grouped

Chips = dict[int, str]

# For a request of one or two chips: how many free chips its ring should have, best first.
# The order leaves the rings in sizes that later jobs can use.
RING_PREFERENCE = {1: (1, 3, 2, 4), 2: (2, 4, 3)}


def rule(devices: Sequence[Device], free: frozenset[str], count: int) -> PlacementRule | None:
    model = devices[0].model
    chips = {d.details["physical_id"]: d.id for d in devices if "physical_id" in d.details}
    if not chips:
        return None  # An XML file does not say which chip is which.
    if model == "Ascend 310P Duo":
        return _duo(devices, free, count)
    # Hosts with a few PCIe cards of these chips have no rings.
    if model == "Ascend 910A" and max(chips) >= 4:
        return _rings_of_four(chips, free, count)
    if model == "Ascend 910B" and max(chips) >= 8:
        return _box16(chips, free, count)
    if model == "Ascend 910 A3":
        return _die_pairs(chips, free, count)
    return None


def _ids(chips: Chips, positions: Iterable[int]) -> frozenset[str]:
    return frozenset(chips[position] for position in positions if position in chips)


def _groups(chips: Chips, size: int) -> list[frozenset[str]]:
    return [_ids(chips, range(start, start + size)) for start in range(0, max(chips) + 1, size)]


def _rings_of_four(chips: Chips, free: frozenset[str], count: int) -> PlacementRule:
    pools = []
    if count == 8:
        pools.append(Pool(frozenset(chips.values())))
    elif count in (1, 2, 4):
        order = RING_PREFERENCE.get(count, ())
        for ring in _groups(chips, 4):
            spare = len(ring & free)
            pools.append(Pool(ring, order.index(spare) if spare in order else 0))
    return PlacementRule(
        "a 910A job takes 1, 2 or 4 chips of one ring (0-3 or 4-7), or all 8", pools
    )


def _box16(chips: Chips, free: frozenset[str], count: int) -> PlacementRule:
    pools = []
    if count <= 8:
        pools = [Pool(ring, len(ring & free)) for ring in _groups(chips, 8)]
    elif count % 2 == 0:
        for places in combinations(range(8), count // 2):
            pools.append(Pool(_ids(chips, [*places, *(place + 8 for place in places)])))
    text = (
        "a 910B Box16 job takes up to 8 chips of one half (0-7 or 8-15), "
        "or the same places in both halves"
    )
    return PlacementRule(text, pools)


def _die_pairs(chips: Chips, free: frozenset[str], count: int) -> PlacementRule:
    cards = _groups(chips, 2)
    pools = []
    if count == 1:
        pools = [Pool(card, len(card & free)) for card in cards]
    elif count % 2 == 0:
        pools = [Pool(frozenset().union(*some)) for some in combinations(cards, count // 2)]
    return PlacementRule("an A3 job takes one die, or whole cards (die pairs 0-1, 2-3, ...)", pools)


def _duo(devices: Sequence[Device], free: frozenset[str], count: int) -> PlacementRule:
    cards = grouped(devices, lambda device: device.pci)
    pools = []
    for whole in combinations(cards, count // 2):
        ids = frozenset(chip.id for card in whole for chip in cards[card])
        if count % 2 == 0:
            pools.append(Pool(ids))
            continue
        for card in cards:
            if card not in whole:
                spare = [chip for chip in cards[card] if chip.id in free]
                pools.append(Pool(ids | {(spare or cards[card])[0].id}, len(spare)))
    return PlacementRule("a 300I Duo job takes whole cards, and at most one odd chip", pools)
