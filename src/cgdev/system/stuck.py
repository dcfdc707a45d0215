"""Records the children that are stuck inside a driver, so that each scan does not add more."""

import os
import time

from cgdev.system import cache, processes
from cgdev.system.files import boot_id
from cgdev.system.processes import Process
from cgdev.system.waiting import attempts


class Stuck:
    def __init__(self, path: str) -> None:
        self._path = path
        kept = cache.load(path, boot_id()) or {}
        self._children = {item: Process(*process) for item, process in kept.items()}

    def wait(self, items: list[str], seconds: float) -> set[str]:
        """The items whose child is still there, `seconds` after it began."""
        stuck = set()
        for item in filter(self._children.__contains__, items):
            child = self._children[item]
            age = time.clock_gettime(time.CLOCK_BOOTTIME) - child.start / os.sysconf("SC_CLK_TCK")
            if not any(processes.is_gone(child) for _ in attempts(seconds - age, 0.01, 0.1)):
                stuck.add(item)
        return stuck

    def add(self, pids: dict[str, int]) -> None:
        if new := {item: child for item, pid in pids.items() if (child := processes.find(pid))}:
            cache.save(self._path, boot_id(), {**self._children, **new})
