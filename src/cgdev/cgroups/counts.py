"""The map in which a job's programs count the opens that they refuse. Each raises OSError.

A map lives as long as a program uses it. A scheduler removes its cgroups before the job's
release, so for those the map is also pinned, where a BPF file system is mounted.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable

from cgdev.cgroups import bpf, program, v2

# Further devices go uncounted. An LRU map of this size would drop entries long before it is full.
MOST_DEVICES = 256
SIZES = struct.calcsize(program.KEY), struct.calcsize(program.COUNT)


def create() -> int:
    return bpf.create_map(*SIZES, MOST_DEVICES, v2.NAME)


def find(pin: str | None, cgroups: Iterable[str]) -> int | None:
    """A descriptor for the job's map, if it has one yet."""
    if pin and os.path.exists(pin):
        return bpf.open_pinned(pin)
    for path in cgroups:
        try:
            for each in v2.programs(path):
                if each.name == v2.NAME and each.map_id:
                    return bpf.open_map(each.map_id)
        except FileNotFoundError:
            continue
    return None


def read(counts: int) -> dict[str, int]:
    """The count for each device, which is spelt as in a rule: 'c 195:1'."""
    kinds = {number: letter for letter, number in program.TYPES.items()}
    rows = sorted(
        (*struct.unpack(program.KEY, key), *struct.unpack(program.COUNT, value))
        for key, value in bpf.map_items(counts, *SIZES)
    )
    return {f"{kinds[kind]} {major}:{minor}": count for kind, major, minor, count in rows if count}
