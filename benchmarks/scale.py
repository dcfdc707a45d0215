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
import warnings
from collections.abc import Callable
from pathlib import Path

from rig import scratch_cgroups

import cgdev
from cgdev.demo.machine import DAVINCI, Machine

ROUNDS = 15
FACTORS = (1, 10)
Step = Callable[[cgdev.Node], object]
STEPS: dict[str, Step] = {
    "list": cgdev.Node.devices,
    "grant and release": lambda node: node.grant("last", npus=1).release(),
    "check": cgdev.Node.check,
}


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


def cpu_milliseconds(step: Step, node: cgdev.Node) -> float:
    start = time.process_time()
    step(node)
    return (time.process_time() - start) * 1000


def peak_megabytes(step: Step, node: cgdev.Node) -> float:
    tracemalloc.start()
    step(node)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main() -> None:
    warnings.filterwarnings("ignore", ".* is a vNPU")
    print("cgroup  step                usual      ten times  ratio     usual  ten times  ratio")
    for (version, _), home, parent in scratch_cgroups([None]):
        nodes = [build(home / str(factor), parent, factor) for factor in FACTORS]
        for name, step in STEPS.items():
            # By turns, so that a change in the machine's speed meets both sizes.
            rounds = [[cpu_milliseconds(step, node) for node in nodes] for _ in range(ROUNDS)]
            usual_ms, ms = map(statistics.median, zip(*rounds))
            usual_mb, mb = (peak_megabytes(step, node) for node in nodes)
            times = f"{usual_ms:6.1f} ms  {ms:8.1f} ms  {ms / usual_ms:5.1f}"
            sizes = f"{usual_mb:5.1f} MB  {mb:6.1f} MB  {mb / usual_mb:5.1f}"
            print(f"v{version}      {name:17} {times}  {sizes}")


if __name__ == "__main__":
    if os.geteuid() != 0:
        sys.exit("this benchmark needs root")
    main()
