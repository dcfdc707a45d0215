"""Times the choice of 8 partitions from 64, and of 80 from 640, side by side.

python benchmarks/placement.py
"""

from __future__ import annotations

import random
import statistics
import time

from cgdev.config import Config
from cgdev.hardware.providers import registry
from cgdev.model.devices import Device, Request
from cgdev.plan import placement

ROUNDS = 41
PROVIDERS = {provider.family: provider for provider in registry.for_config(Config())}


def partitions(cards: int, leased: float, rng: random.Random) -> list[Device]:
    """Eight to a card, two cards to a switch, four to a NUMA node, eight to a hive."""
    devices = []
    for number in range(8 * cards):
        card, switch = number // 8, number // 16
        device = Device(str(number), "amd", "gpu", "amd", "MI300X CPX", f"{card:04x}:01:00.0")
        device = device._replace(
            card=str(card),
            hive=str(card // 8),
            numa=(card // 4,),
            bridges=(f"host{switch}", f"root{switch}", f"up{switch}", f"down{card}"),
            state="leased" if rng.random() < leased else "free",
        )
        devices.append(device)
    return devices


def milliseconds(devices: list[Device], count: int) -> float:
    start = time.thread_time()
    placement.choose(devices, Request(gpus=count), PROVIDERS)
    return (time.thread_time() - start) * 1000


def main() -> None:
    print("leased  8 of 64 (under 10 ms)  80 of 640  ratio (at most 30)")
    for leased in (0.0, 0.3, 0.6):
        rng = random.Random(1)
        rounds = [
            [milliseconds(partitions(cards, leased, rng), cards) for cards in (8, 80)]
            for _ in range(ROUNDS)
        ]
        small, large = map(statistics.median, zip(*rounds))
        print(f"{leased:6.0%}  {small:18.2f} ms  {large:6.2f} ms  {large / small:5.1f}")


if __name__ == "__main__":
    main()
