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
    """A name that shows the job. The token makes sure that it is no one else's cgroup."""
    plain = "".join(c if c.isascii() and (c.isalnum() or c in "._-") else "_" for c in job[:100])
    return f"cgdev-{plain}-{token}"


def make(path: str) -> None:
    with failing_as(f"cannot make the cgroup {path}"):
        try:
            os.mkdir(path, 0o755)
        except FileExistsError:
            # The ledger shows the name first, so the owner of a delegated parent could race us.
            if os.stat(path).st_uid != 0:
                raise
        # A hook runs under the job's umask, and the job must be able to read its own cgroup.
        os.chmod(path, 0o755)


def write(path: str, text: str) -> None:
    with closing(os.open(path, os.O_WRONLY)) as descriptor:
        os.write(descriptor, text.encode())


def enter(path: str, pid: int) -> None:
    """Move a process with all of its threads. Its children stay where they are."""
    with failing_as(f"cannot move pid {pid} into {path}"):
        write(f"{path}/cgroup.procs", str(pid))


def walk(path: str, upwards: bool = False) -> Iterator[str]:
    """The cgroup and those below it, parents first or else last. Nothing if it is gone.

    A scheduler gives cgroups to users, who can nest them deeper than a path can be long. So this
    goes by one descriptor, and what it gives for such a cgroup is valid only until the next.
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
        # Most have none, and to list a cgroup's files takes ten times as long.
        if os.stat(cgroup).st_nlink == 2:
            return []
        with os.scandir(cgroup) as entries:
            return [entry.name for entry in entries if entry.is_dir()]
    except OSError as error:
        if error.errno not in VANISHED:
            raise
        return []


def members(path: str) -> list[int]:
    """The processes in a subtree. One in a pid namespace that is out of sight shows as 0."""
    pids: set[int] = set()
    for directory in walk(path):
        try:
            pids.update(map(int, read_bytes(f"{directory}/cgroup.procs").split()))
        except OSError as error:
            # A threaded cgroup has no list of its own; its parent's covers it.
            if error.errno not in (*VANISHED, errno.EOPNOTSUPP):
                raise
    return sorted(pids)


def remove(path: str) -> bool:
    """Remove a subtree if it is empty. That the kernel agrees is the proof that it is."""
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
    """Kill what is in a subtree and remove it. False if something outlives the deadline."""
    for _ in attempts(deadline - time.monotonic(), 0.0002, 0.05):
        if remove(path):
            return True
        _kill(path)
    return remove(path)


def _kill(path: str) -> None:
    try:
        write(f"{path}/cgroup.kill", "1")
    except FileNotFoundError:
        # v1, and v2 before Linux 5.14. A process that forks meanwhile is met on the next round.
        pids = [pid for pid in members(path) if pid > 0]
        free = os.sysconf("SC_OPEN_MAX") - len(os.listdir("/proc/self/fd"))
        at_once = max(1, min(PIDFDS_AT_ONCE, free // 2 - 2))
        for start in range(0, len(pids), at_once):
            _kill_members(path, pids[start : start + at_once])


def _kill_members(path: str, pids: list[int]) -> None:
    """Pin each pid, then check that it is still inside, so that no reused pid is hit."""
    pinned: dict[int, int | None] = {}
    with ExitStack() as stack:
        for pid in pids:
            try:
                pinned[pid] = stack.enter_context(closing(os.pidfd_open(pid)))
            except ProcessLookupError:
                continue
            except (OSError, AttributeError):
                pinned[pid] = None  # Before Linux 5.3 the second look is all there is.
        for pid in pinned.keys() & set(members(path)):
            with suppress(ProcessLookupError):
                if (pidfd := pinned[pid]) is None:
                    os.kill(pid, signal.SIGKILL)
                else:
                    signal.pidfd_send_signal(pidfd, signal.SIGKILL)
