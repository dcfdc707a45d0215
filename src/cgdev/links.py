"""How close devices are to each other, and which of them make the closest set.

A device's place is a path through a tree of six levels: hive, NUMA node, host bridge, root
port, nearest PCI switch, card. Two devices are as close as their paths have levels in common.
One set is closer than another if more of its pairs share the first level; on a tie, the second;
and so on down. So the worst link counts first, as it does in a collective operation.
"""

from __future__ import annotations

from cgdev.devices import Device

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    Place = tuple[object, ...]
    # Less is better. Costs are added field by field and compared in order: the set's links,
    # the links that it takes from the devices left free, and its devices' positions in the list.
    Cost = tuple[int, int, int]
    Choice = tuple[Cost, tuple[Device, ...]]

LEVELS = 6
# Room for any number of pairs, so that no deeper level can outweigh the one above it.
LEVEL_BITS = 32


def place(device: Device) -> Place:
    card = device.pci or device.id
    bridges = device.bridges
    host = bridges[0] if bridges else card
    root_port = bridges[1] if len(bridges) > 1 else card
    # A switch is two bridges: its upstream port, and the port that the device hangs on.
    switch = bridges[-2] if len(bridges) > 3 else root_port
    return device.hive, device.numa, host, root_port, switch, card


def closeness(one: Device, other: Device) -> int:
    """The levels that two devices share below the hive, which an adapter is never part of."""
    shared = 0
    for mine, theirs in zip(place(one)[1:], place(other)[1:]):
        if mine != theirs:
            break
        shared += 1
    return shared


def _pairs(count: int) -> int:
    return count * (count - 1) // 2


def _total(choices: Iterable[Choice]) -> Choice:
    links = loss = position = 0
    devices: list[Device] = []
    for cost, chosen in choices:
        links += cost[0]
        loss += cost[1]
        position += cost[2]
        devices += chosen
    return (links, loss, position), tuple(devices)


class Chooser:
    """Chooses among the free devices, exactly and in time linear in their number."""

    def __init__(self, free: Sequence[Device]) -> None:
        self._places = {device.id: place(device) for device in free}
        self._positions = {device.id: position for position, device in enumerate(free)}
        self._free_below: dict[Place, int] = {}
        for path in self._places.values():
            for depth in range(1, LEVELS + 1):
                self._free_below[path[:depth]] = self._free_below.get(path[:depth], 0) + 1

    def closest(self, candidates: Sequence[Device], count: int) -> Choice:
        """The best `count` of the candidates, which are free and at least that many."""
        self._known: dict[tuple[Place, int], Choice] = {}
        return self._best((), candidates, count)

    def _best(self, branch: Place, devices: Sequence[Device], count: int) -> Choice:
        if (branch, count) not in self._known:
            if len(branch) == LEVELS:
                chosen = tuple(devices[:count])
                below: Choice = (0, 0, sum(self._positions[d.id] for d in chosen)), chosen
            else:
                below = self._spread(branch, devices, count)
            weight = 1 << LEVEL_BITS * (LEVELS - len(branch))
            free = self._free_below.get(branch, count)
            lost = _pairs(free) - _pairs(free - count)
            here: Choice = (-weight * _pairs(count), weight * lost, 0), ()
            self._known[branch, count] = _total([here, below]) if branch else below
        return self._known[branch, count]

    def _spread(self, branch: Place, devices: Sequence[Device], count: int) -> Choice:
        """Share `count` out among a branch's children.

        Pairs grow with the square of a share, so the most pairs come from taking the largest
        children whole, and the rest from one more. Only which children is left to choose.
        """
        children: dict[Place, list[Device]] = {}
        for device in devices:
            children.setdefault(self._places[device.id][: len(branch) + 1], []).append(device)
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
                lost = among_whole[child][0]
                cost += [spare[0], (-lost[0], -lost[1], -lost[2])]
            options.append((tuple(map(sum, zip(*cost))), child))
        _, last = min(options, key=lambda option: option[0])
        others = [choice for choice, child in whole if child != last][:taken]
        return _total([*others, self._best(last, children[last], rest)])
