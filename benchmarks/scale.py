"""Times each step on a usual node and on one ten times its size, and takes its peak memory.

    python benchmarks/scale.py        as root

The usual node has 128 PCI functions, and 64 partitions on 8 cards, each with a job but the last.
"""

from __future__ import annotations

import os
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

from rig import scratch_cgroups

import cgdev
from cgdev.demo.machine import DAVINCI, Machine

ROUNDS = 7
FACTORS = (1, 10)


def build(home: Path, parent: str, factor: int) -> cgdev.Node:
    machine = Machine(home / "sysroot")
    cards = [f"0000:{0x10 + card:02x}:00.0" for card in range(8 * factor)]
    machine.ascend_npus(cards)
    for card, part in ((card, part) for card in range(len(cards)) for part in range(8)):
        machine.node(f"vdavinci{100 + 16 * card + part}", DAVINCI, 100 + 16 * card + part)
    for other in range(120 * factor):
        machine.pci(f"0000:{0x80 + other // 32:02x}:{other % 32:02x}.0", "8086:2020", 0x0880)
    node = cgdev.Node(sysroot=machine.root, state_dir=home / "state", cgroup_parent=parent)
    for device in node.devices()[:-1]:
        node.grant(device.name, devices=device.name)
    return node


def measure(step: Callable[[], object]) -> tuple[float, float]:
    """Milliseconds of CPU time, and megabytes."""
    times = []
    for _ in range(ROUNDS):
        start = time.process_time()
        step()
        times.append((time.process_time() - start) * 1000)
    tracemalloc.start()
    step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return statistics.median(times), peak / 1e6


def main() -> None:
    print("cgroup  step                usual      ten times  ratio     usual  ten times  ratio")
    usual = {}
    for (version, factor), home, parent in scratch_cgroups(FACTORS):
        node = build(home, parent, factor)
        steps = {
            "list": node.devices,
            "grant and release": lambda node=node: node.grant("last", npus=1).release(),
            "check": node.check,
        }
        for name, step in steps.items():
            ms, mb = measure(step)
            old_ms, old_mb = usual.setdefault((version, name), (ms, mb))
            if factor > 1:
                times = f"{old_ms:6.1f} ms  {ms:8.1f} ms  {ms / old_ms:5.1f}"
                sizes = f"{old_mb:5.1f} MB  {mb:6.1f} MB  {mb / old_mb:5.1f}"
                print(f"v{version}      {name:17} {times}  {sizes}")


if __name__ == "__main__":
    if os.geteuid() != 0:
        sys.exit("this benchmark needs root")
    main()
