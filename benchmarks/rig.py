"""What the benchmarks share: scratch cgroups, and a stand-in node."""

from __future__ import annotations

import compileall
import os
import tempfile
import time
import venv
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import cffi

import cgdev
from cgdev.cgroups import mounts, tree
from cgdev.demo.machine import Machine

T = TypeVar("T")


def scratch_cgroups(cases: Iterable[T]) -> Iterator[tuple[tuple[int, T], Path, str]]:
    """For each cgroup version and case, a directory and a child of this process's own cgroup."""
    hierarchies = {hierarchy.version: hierarchy for hierarchy in mounts.mounted()}
    for version, case in ((version, case) for version in sorted(hierarchies) for case in cases):
        # In memory, as /run and sysfs are.
        with tempfile.TemporaryDirectory(prefix="cgdev-benchmark-", dir="/dev/shm") as home:
            parent = f"{hierarchies[version].cgroup_of(os.getpid())}/{Path(home).name}"
            os.mkdir(parent)
            try:
                yield (version, case), Path(home), parent
            finally:
                tree.destroy(parent, time.monotonic() + 60)


def clean_python(directory: Path) -> str:
    """A Python that finds cgdev and nothing else, as a slow .pth file would lengthen any start."""
    venv.create(directory, symlinks=True)
    (packages,) = directory.glob("lib/python*/site-packages")
    sources = [str(Path(module.__file__ or "").parents[1]) for module in (cgdev, cffi)]
    (packages / "paths.pth").write_text("\n".join(sources))
    compileall.compile_dir(Path(cgdev.__file__).parent, quiet=2)
    return str(directory / "bin/python")


def gpu_node(home: Path, parent: str, gpus: int, config: str = "") -> dict[str, str]:
    """The keywords for a Node of that many GPUs."""
    machine = Machine(home / "sysroot")
    for minor in range(gpus):
        machine.nvidia_gpu(f"0000:{0x10 + minor:02x}:00.0", minor, numa=2 * minor // gpus)
    keywords = {"sysroot": str(machine.root), "state_dir": f"{home}/state", "cgroup_parent": parent}
    if config:
        (home / "cgdev.toml").write_text(config)
        keywords["config"] = f"{home}/cgdev.toml"
    return keywords


def options(keywords: dict[str, str]) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in keywords.items()]
