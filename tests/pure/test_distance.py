"""The chooser against brute force, on trees more ragged than any real machine."""

import random
from itertools import combinations

import pytest

from cgdev.hardware.links import with_hives
from cgdev.model.devices import Device
from cgdev.plan import distance


def random_devices(rng):
    devices = []
    for number in range(rng.randint(1, 10)):
        hive, host, port, switch, card = (rng.randint(0, 1) for _ in range(5))
        numa = rng.randint(0, 3)
        path = f"{numa}{host}{port}{switch}"
        bridges = (path[:2], path[:3], f"up{path}", f"down{path}{card}")
        device = Device(
            str(number), "f", "gpu", "v", "m", f"{path}{card}", numa=(numa,), socket=numa // 2
        )
        devices.append(device._replace(bridges=bridges, hive=rng.choice([None, "0", str(hive)])))
    return devices


def shared_pairs(devices):
    places = [distance.place(device) for device in devices]
    pairs = list(combinations(places, 2))
    hives = sum(a[0] == b[0] and a[0] is not None for a, b in pairs)
    return [hives, *(sum(a[:n] == b[:n] for a, b in pairs) for n in range(2, 9))]


@pytest.mark.parametrize("seed", range(60))
def test_the_set_is_the_closest_and_then_leaves_the_closest_rest(seed):
    devices = random_devices(random.Random(seed))

    def merit(chosen):
        return shared_pairs(chosen), shared_pairs([d for d in devices if d not in chosen])

    for count in range(1, len(devices) + 1):
        _, chosen = distance.Chooser(devices, lambda _: 0).closest(devices, count)
        assert len(set(chosen)) == count
        assert merit(chosen) == max(map(merit, combinations(devices, count)))


def closest_pair(*places):
    devices = [
        Device(str(n), "f", "gpu", "v", "m", str(n), **place) for n, place in enumerate(places)
    ]
    return sorted(int(d.id) for d in distance.Chooser(devices, lambda _: 0).closest(devices, 2)[1])


def test_a_hive_across_numa_nodes_beats_unlinked_neighbours():
    unlinked = {"numa": (0,)}
    linked = [{"numa": (numa,), "hive": "h"} for numa in (0, 1)]
    assert closest_pair(unlinked, unlinked, *linked) == [2, 3]


def test_a_switch_inside_the_card_does_not_hide_the_one_above_it():
    def below(leaf, port):
        above = ("host", "root", "up", f"down{leaf}", f"up{leaf}", f"down{leaf}{port}")
        return {"bridges": (*above, f"card-up{leaf}{port}", f"card-down{leaf}{port}")}

    assert closest_pair(below(0, 1), below(1, 0), below(1, 1)) == [1, 2]


def hives(links):
    devices = [
        Device(name, "f", "gpu", "v", "m", name, notes={"links": list(ends)})
        for name, ends in links.items()
    ]
    return [device.hive for device in with_hives(devices)]


def test_a_hive_is_cards_that_all_have_links_to_each_other_or_to_a_switch():
    assert hives({"a": "S", "b": "ST", "c": "S", "d": "U", "e": ""}) == [*"aaa", None, None]
    # A DGX-1's mesh: two fours, and one link from each card to its twin.
    mesh = {str(n): [str(n ^ step) for step in (1, 2, 3, 4)] for n in range(8)}
    assert hives(mesh) == [*"00004444"]
