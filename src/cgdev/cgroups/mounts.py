"""Finds the hierarchy that controls devices, and a process's place in it."""

from __future__ import annotations

import errno
import os
import re
from contextlib import suppress
from typing import NamedTuple

from cgdev.errors import NodeFaultError, failing_as
from cgdev.state.lease import JobCgroup
from cgdev.system import processes
from cgdev.system.files import read_text


class Hierarchy(NamedTuple):
    version: int
    mount_point: str
    # The cgroup that is mounted there. It is not "/" in some containers.
    root: str
    device: int

    def identity(self) -> list[object]:
        return [self.mount_point, self.device, os.stat(self.mount_point).st_ino]

    def foreign(self, path: str) -> JobCgroup:
        """A cgroup of this hierarchy that a scheduler has made."""
        return JobCgroup(path, self.version, self.identity(), os.stat(path).st_ino)

    def cgroup_of(self, pid: int) -> str:
        while True:
            thread = processes.live_thread(pid)
            if thread is None:
                raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))
            name = self.name_of(thread)
            if processes.is_live(thread):
                break
        if not is_within(name, self.root) or "/../" in f"{name}/":
            raise NodeFaultError(f"pid {pid} is in the cgroup {name}, which is not mounted here")
        return os.path.normpath(f"{self.mount_point}/{name[len(self.root) :]}")

    def name_of(self, pid: int) -> str:
        # The kernel allows no newline in a cgroup's name, so a user cannot forge a line.
        for line in read_text(f"/proc/{pid}/cgroup").split("\n")[:-1]:
            number, controllers, name = line.split(":", 2)
            if "devices" in controllers.split(",") if self.version == 1 else number == "0":
                return name
        raise NodeFaultError(f"pid {pid} is in no cgroup of the hierarchy at {self.mount_point}")


# A cache of each hierarchy and its top directory by device, as the mount table is slow to read.
_known: dict[int, tuple[Hierarchy, os.stat_result]] = {}


def is_within(path: str, ancestor: str) -> bool:
    return f"{path}/".startswith(f"{ancestor.rstrip('/')}/")


def for_jobs(parent: str | None) -> Hierarchy:
    """The hierarchy of `parent`, if given. Otherwise v1 wins, as a hybrid host filters there."""
    if parent:
        return containing(os.path.realpath(parent))
    found = mounted()
    if not found:
        raise NodeFaultError(
            "no devices controller: neither cgroup v1's devices hierarchy nor cgroup2 is mounted"
        )
    return min(found, key=lambda hierarchy: (hierarchy.version, len(hierarchy.root)))


def containing(directory: str) -> Hierarchy:
    """The hierarchy of a directory, found by its file system, since file names can be faked."""
    with failing_as(f"cannot use the cgroup {directory}"):
        device = os.stat(f"{directory}/").st_dev
    with suppress(KeyError, OSError):
        hierarchy, top = _known[device]
        is_mounted = os.path.samestat(top, os.stat(hierarchy.mount_point))
        if is_mounted and is_within(directory, hierarchy.mount_point):
            return hierarchy
    for hierarchy in reversed(mounted()):
        if hierarchy.device == device and is_within(directory, hierarchy.mount_point):
            _known[device] = hierarchy, os.stat(hierarchy.mount_point)
            return hierarchy
    raise NodeFaultError(
        f"{directory} has no devices controller: it is neither in cgroup v1's devices hierarchy "
        "nor in cgroup2"
    )


def unified_root() -> str | None:
    return next((h.mount_point for h in mounted() if (h.version, h.root) == (2, "/")), None)


def mounted() -> list[Hierarchy]:
    # Of two mounts on one point, the later covers the earlier.
    found = {}
    for line in read_text("/proc/self/mountinfo").split("\n"):
        if " - cgroup" not in line:
            continue
        mount, _, source = (part.split(" ") for part in line.partition(" - "))
        if source[0] == "cgroup2" or (source[0] == "cgroup" and "devices" in source[2].split(",")):
            hierarchy = Hierarchy(
                version=2 if source[0] == "cgroup2" else 1,
                mount_point=_unescape(mount[4]),
                root=_unescape(mount[3]),
                device=os.makedev(*map(int, mount[2].split(":"))),
            )
            # A mount stays listed when another is mounted over it.
            with suppress(OSError):
                if os.stat(hierarchy.mount_point).st_dev == hierarchy.device:
                    found[hierarchy.mount_point] = hierarchy
    return list(found.values())


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)
