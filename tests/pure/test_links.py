"""The chooser against brute force, on trees more ragged than any real machine."""

import random
from itertools import combinations

import pytest

from cgdev import links
from cgdev.devices import Device


def random_devices(rng):
    devices = []
    for number in range(rng.randint(1, 10)):
        hive, numa, host, port, switch, card = (rng.randint(0, 1) for _ in range(6))
        path = f"{numa}{host}{port}{switch}"
        bridges = (path[:2], path[:3], f"up{path}", f"down{path}{card}")
        device = Device(str(number), "f", "gpu", "v", "m", f"{path}{card}", numa=(numa,))
        devices.append(device.replace(bridges=bridges, hive=str(hive * rng.randint(0, 1))))
    return devices


def shared_pairs(devices):
    places = [links.place(device) for device in devices]
    return [sum(a[:n] == b[:n] for a, b in combinations(places, 2)) for n in range(1, 7)]


@pytest.mark.parametrize("seed", range(60))
def test_the_set_is_the_closest_and_then_leaves_the_closest_rest(seed):
    devices = random_devices(random.Random(seed))

    def merit(chosen):
        return shared_pairs(chosen), shared_pairs([d for d in devices if d not in chosen])

    for count in range(1, len(devices) + 1):
        _, chosen = links.Chooser(devices).closest(devices, count)
        assert len(set(chosen)) == count
        assert merit(chosen) == max(map(merit, combinations(devices, count)))
