"""How close devices are to each other, and which of them make the closest set.

A device's place is a path through a tree: hive, socket, NUMA node, host bridge, three levels of
PCI switches, card. Two devices are as close as their paths have levels in common. One set is closer
than another if more of its pairs share the first level; on a tie, the second; and so on down.
So the worst link counts first, as it does in a collective operation.
"""

import operator
from collections.abc import Callable, Iterable, Sequence

from cgdev.model.devices import Device, grouped

Place = tuple[object, ...]
# Lower is better. Costs are added field by field, and compared in this order: the set's links, its
# distance from the job's other devices, the links that it takes from the devices left free, and its
# devices' positions in the list.
Cost = tuple[int, ...]
Choice = tuple[Cost, tuple[Device, ...]]

LEVELS = 8
NO_HIVE = (None,)
# Room for any number of pairs, so that no deeper level can outweigh the one above it.
LEVEL_BITS = 32


def place(device: Device) -> Place:
    card = device.pci or device.id
    bridges = device.bridges
    host = bridges[0] if bridges else card
    root_port = bridges[1] if len(bridges) > 1 else card
    # A switch is two bridges, and is identified by the port above it. Some cards contain a switch.
    # None groups the devices that are attached directly to the previous level's switch.
    second, third = (bridges[port] if len(bridges) > port + 1 else None for port in (3, 5))
    return device.hive, device.socket, device.numa, host, root_port, second, third, card


def closeness(one: Device, other: Device) -> int:
    """How many levels two devices share. The hive is skipped, as an adapter is never in one."""
    shared = 0
    for mine, theirs in zip(place(one)[1:], place(other)[1:]):
        if mine != theirs:
            break
        shared += 1
    return shared


def _pairs(count: int) -> int:
    return count * (count - 1) // 2


def _total(choices: Iterable[Choice]) -> Choice:
    costs: list[Cost] = [(0, 0, 0, 0)]
    devices: list[Device] = []
    for cost, chosen in choices:
        costs.append(cost)
        devices += chosen
    return tuple(map(sum, zip(*costs))), tuple(devices)


class Chooser:
    """Chooses among the free devices, exactly and in time linear in their number."""

    def __init__(self, free: Sequence[Device], remoteness: Callable[[Device], int]) -> None:
        """`remoteness` is how far a device's card is from what else the job gets."""
        self._remoteness = remoteness
        self._places = {device.id: place(device) for device in free}
        self._positions = {device.id: position for position, device in enumerate(free)}
        self._free_below: dict[Place, int] = {}
        for path in self._places.values():
            for depth in range(1, LEVELS + 1):
                self._free_below[path[:depth]] = self._free_below.get(path[:depth], 0) + 1

    def closest(self, candidates: Sequence[Device], count: int) -> Choice:
        """The best `count` of the candidates, which are free and at least that many."""
        self._known: dict[tuple[Place, int], Choice] = {}
        hived = [device for device in candidates if device.hive is not None]
        loose = [device for device in candidates if device.hive is None]
        # Two devices in no hive do not share a hive, so they are chosen apart from the rest.
        options = []
        for inside in range(max(0, count - len(loose)), min(count, len(hived)) + 1):
            parts = [self._spread((), hived, inside)] if inside else []
            parts += [self._best(NO_HIVE, loose, count - inside)] if inside < count else []
            options.append(_total(parts))
        return min(options, key=lambda option: option[0])

    def _best(self, branch: Place, devices: Sequence[Device], count: int) -> Choice:
        if (branch, count) not in self._known:
            if len(branch) == LEVELS:
                chosen = tuple(devices[:count])
                position = sum(self._positions[device.id] for device in chosen)
                below: Choice = (0, count * self._remoteness(chosen[0]), 0, position), chosen
            else:
                below = self._spread(branch, devices, count)
            weight = 0 if branch == NO_HIVE else 1 << LEVEL_BITS * (LEVELS - len(branch))
            free = self._free_below[branch]
            lost = _pairs(free) - _pairs(free - count)
            here = -weight * _pairs(count), 0, weight * lost, 0
            self._known[branch, count] = tuple(map(operator.add, here, below[0])), below[1]
        return self._known[branch, count]

    def _spread(self, branch: Place, devices: Sequence[Device], count: int) -> Choice:
        """Share `count` out among a branch's children.

        Pairs grow with the square of a share, so the most pairs come from taking the largest
        children whole, and the rest from one more. Only which children is left to choose.
        """
        children = grouped(devices, lambda device: self._places[device.id][: len(branch) + 1])
        if len(children) == 1:
            return self._best(next(iter(children)), devices, count)
        rest, taken = count, 0
        for size in sorted(map(len, children.values()), reverse=True):
            if size >= rest:
                break
            rest -= size
            taken += 1

        # Whole children, best first. One spare is kept, in case one of them holds the rest.
        whole = []
        if taken:
            sizes = {child: len(members) for child, members in children.items()}
            whole = [(self._best(c, children[c], size), c) for c, size in sizes.items()]
            whole = sorted(whole, key=lambda entry: entry[0][0])[: taken + 1]
        usual = _total(choice for choice, _ in whole[:taken])
        among_whole = {child: choice for choice, child in whole[:taken]}

        options = []
        for child, members in children.items():
            if len(members) < rest:
                continue
            cost = [self._best(child, members, rest)[0], usual[0]]
            if child in among_whole:
                spare, _ = whole[taken]
                if len(spare[1]) != len(members):
                    continue
                cost += [spare[0], tuple(-field for field in among_whole[child][0])]
            options.append((tuple(map(sum, zip(*cost))), child))
        _, last = min(options, key=lambda option: option[0])
        others = [choice for choice, child in whole if child != last][:taken]
        return _total([*others, self._best(last, children[last], rest)])
