"""The life of a cgroup, which is alike on v1 and v2: make, enter, empty, remove."""

from __future__ import annotations

import errno
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from cgdev.errors import failing_as
from cgdev.system.files import closing, read_bytes
from cgdev.system.waiting import attempts

# A cgroup that is removed while one of its files is open gives ENODEV.
VANISHED = (errno.ENOENT, errno.ENODEV)
PIDFDS_AT_ONCE = 200


def name_for(job: str, token: str) -> str:
    """A cgroup's name, which shows the job. The token makes the name unique."""
    plain = "".join(c if c.isascii() and (c.isalnum() or c in "._-") else "_" for c in job[:100])
    return f"cgdev-{plain}-{token}"


def make(path: str) -> None:
    with failing_as(f"cannot make the cgroup {path}"):
        try:
            os.mkdir(path, 0o755)
        except FileExistsError:
            # The name is public in the ledger, so a delegated parent's owner could make it first.
            if os.stat(path).st_uid != 0:
                raise
        # A hook runs under the job's umask, and the job must be able to read its own cgroup.
        os.chmod(path, 0o755)


def write(path: str, text: str) -> None:
    with closing(os.open(path, os.O_WRONLY)) as descriptor:
        os.write(descriptor, text.encode())


def enter(path: str, pid: int) -> None:
    """Move a process with all of its threads. The process's children stay where they are."""
    with failing_as(f"cannot move pid {pid} into {path}"):
        write(f"{path}/cgroup.procs", str(pid))


def walk(path: str, upwards: bool = False) -> Iterator[str]:
    """The cgroup and its descendants, parents first, or last if `upwards`. Nothing if it is gone.

    Users can nest a scheduler's cgroups deeper than the longest path. So the walk uses a single
    descriptor, and the path that it yields for a descendant is valid only until the next one.
    """
    here = _opened(path, None)
    if here is None:
        return
    trail: list[tuple[str, list[str]]] = []
    try:
        if not upwards:
            yield path
        pending = children(here)
        while pending or trail:
            if not pending:
                above = os.open("..", os.O_RDONLY, dir_fd=here)
                os.close(here)
                here, (name, pending) = above, trail.pop()
                if upwards:
                    yield f"/proc/self/fd/{here}/{name}"
                continue
            name = pending.pop()
            if (below := _opened(name, here)) is not None:
                os.close(here)
                here = below
                trail.append((name, pending))
                if not upwards:
                    yield f"/proc/self/fd/{here}"
                pending = children(here)
        if upwards:
            yield path
    finally:
        os.close(here)


def _opened(path: str, directory: int | None) -> int | None:
    try:
        return os.open(path, os.O_RDONLY | os.O_DIRECTORY, dir_fd=directory)
    except OSError as error:
        if error.errno not in VANISHED:
            raise
        return None


def children(cgroup: str | int) -> list[str]:
    try:
        # Most cgroups have no children, and listing a cgroup takes ten times as long as a stat.
        if os.stat(cgroup).st_nlink == 2:
            return []
        with os.scandir(cgroup) as entries:
            return [entry.name for entry in entries if entry.is_dir()]
    except OSError as error:
        if error.errno not in VANISHED:
            raise
        return []


def members(path: str) -> list[int]:
    """The pids in a subtree. A process outside the caller's pid namespace shows as 0."""
    pids: set[int] = set()
    for directory in walk(path):
        try:
            pids.update(map(int, read_bytes(f"{directory}/cgroup.procs").split()))
        except OSError as error:
            # A threaded cgroup has no cgroup.procs of its own. Its parent lists the processes.
            if error.errno not in (*VANISHED, errno.EOPNOTSUPP):
                raise
    return sorted(pids)


def remove(path: str) -> bool:
    """Remove a subtree if it is empty. Only a successful rmdir proves that it was."""
    for directory in walk(path, upwards=True):
        try:
            os.rmdir(directory)
        except OSError as error:
            if error.errno == errno.EBUSY:
                return False
            if error.errno not in VANISHED:
                raise
    return True


def destroy(path: str, deadline: float) -> bool:
    """Kill a subtree's processes and remove it. False if a process outlives the deadline."""
    for _ in attempts(deadline - time.monotonic(), 0.0002, 0.05):
        if remove(path):
            return True
        _kill(path)
    return remove(path)


def _kill(path: str) -> None:
    try:
        write(f"{path}/cgroup.kill", "1")
    except FileNotFoundError:
        # v1, and v2 before Linux 5.14. A child that is forked meanwhile dies in the next round.
        pids = [pid for pid in members(path) if pid > 0]
        free = os.sysconf("SC_OPEN_MAX") - len(os.listdir("/proc/self/fd"))
        at_once = max(1, min(PIDFDS_AT_ONCE, free // 2 - 2))
        for start in range(0, len(pids), at_once):
            _kill_members(path, pids[start : start + at_once])


def _kill_members(path: str, pids: list[int]) -> None:
    """Open a pidfd for each pid, then recheck its cgroup, so that no reused pid is killed."""
    pinned: dict[int, int | None] = {}
    with ExitStack() as stack:
        for pid in pids:
            try:
                pinned[pid] = stack.enter_context(closing(os.pidfd_open(pid)))
            except ProcessLookupError:
                continue
            except (OSError, AttributeError):
                pinned[pid] = None  # Before Linux 5.3 the recheck is the only protection.
        for pid in pinned.keys() & set(members(path)):
            with suppress(ProcessLookupError):
                if (pidfd := pinned[pid]) is None:
                    os.kill(pid, signal.SIGKILL)
                else:
                    signal.pidfd_send_signal(pidfd, signal.SIGKILL)
