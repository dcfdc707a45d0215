"""What /proc says about processes. Any of them can exit between two reads."""

from __future__ import annotations

import os
import resource
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from cgdev._linux import lib
from cgdev.errors import cause, warn
from cgdev.system.accounts import FIRST_ORDINARY_UID
from cgdev.system.files import read_bytes, read_text

GONE = (FileNotFoundError, ProcessLookupError)
CAP_SYS_RESOURCE = 1 << 24
EXITING, KERNEL_THREAD = 0x4, 0x00200000
# The inode of the pid namespace from which every process can be seen.
HOST_NAMESPACE = 0xEFFFFFFC


class Process(NamedTuple):
    """A pid is reused, but not within one clock tick; and it has meaning in one namespace only."""

    pid: int
    start: int
    namespace: int


class Status(NamedTuple):
    """From /proc/PID/stat. psutil has no flags, and gives the start by the wall clock."""

    state: bytes
    parent: int
    session: int
    flags: int
    threads: int
    # In clock ticks since the boot.
    start: int


def status(pid: int) -> Status | None:
    try:
        # The name is the user's, and may hold spaces and parentheses.
        fields = read_bytes(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    except GONE:
        return None
    return Status(fields[0], *(int(fields[n]) for n in (1, 3, 6, 17, 19))) if fields else None


def find(pid: int) -> Process | None:
    """The user-space process that has this pid, unless it has exited."""
    now = status(pid)
    if not now or now.flags & KERNEL_THREAD:
        return None
    # A leader that has exited shows as a zombie while its other threads run on.
    if now.state in (b"Z", b"X") and now.threads <= 1:
        return None
    return Process(pid, now.start, _pid_namespace())


def is_gone(process: Process) -> bool:
    """True only with proof. A process that cannot be seen is alive."""
    try:
        if process.namespace == _pid_namespace():
            return find(process.pid) != process
        # The process was recorded in another pid namespace, and has a different pid here.
        return is_in_sight(process) and not any(
            process.pid in ids(each.pid).get("NSpid", ())
            for each in map(find, every_pid())
            if each and each.start == process.start
        )
    except OSError:
        return False


def is_in_sight(process: Process) -> bool:
    own = _pid_namespace()
    return own == process.namespace or (own == HOST_NAMESPACE and os.geteuid() == 0)


def has_session(leader: Process) -> bool:
    """Is any process left in the session that `leader` led? Unknown means yes."""
    if not is_gone(leader):
        return True
    # The kernel gives a session's id to no new process while the session has members.
    if find(leader.pid):
        return False
    members = (pid for pid in every_pid() if (now := status(pid)) and now.session == leader.pid)
    return any(map(find, members))


def live_thread(pid: int) -> int | None:
    """The main thread, or if that has exited, another. /proc takes its id in place of a pid."""
    if is_live(pid):
        return pid
    try:
        return next(filter(is_live, map(int, os.listdir(f"/proc/{pid}/task"))), None)
    except GONE:
        return None


def is_live(thread: int) -> bool:
    """An exiting thread is not live: v1 shows it in the root cgroup, and v2 does not move it."""
    now = status(thread)
    return now is not None and not now.flags & EXITING


def owner(pid: int) -> int | None:
    """The effective uid, or None if the process has exited."""
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except GONE:
        return None


def ids(pid: int) -> dict[str, list[int]]:
    """The process's "Uid" and "Gid" (real, effective, saved, filesystem), "Groups" and "NSpid"."""
    try:
        # The kernel escapes a newline in the process's name, so no user can forge a line.
        rows = (line.partition(":") for line in read_text(f"/proc/{pid}/status").split("\n"))
    except GONE:
        return {}
    keys = "Uid", "Gid", "Groups", "NSpid"
    return {key: [*map(int, ids.split())] for key, _, ids in rows if key in keys}


def uids(pid: int) -> set[int]:
    """A daemon that has only borrowed a uid has several."""
    return set(ids(pid).get("Uid", ()))


def name_of(pid: int) -> str | None:
    """The process's name, which its owner can choose. None if the process has exited."""
    try:
        return os.fsdecode(read_bytes(f"/proc/{pid}/comm")[:-1])
    except GONE:
        return None


def label(pid: int) -> str:
    name = name_of(pid)
    return f"pid {pid}" if name is None else f"pid {pid} ({name})"


def every_pid() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def _pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def open_devices(
    wanted: set[int], exempt: set[int] | None, deadline: float, pids: Iterable[int] | None = None
) -> dict[int, set[int]]:
    """Map each `wanted` character device that an ordinary user's process has open to those pids.

    The search stops at the deadline. Processes with few descriptors go first, so none hides others.
    Where `exempt` is None, root's and the services' processes count too.
    """
    tables = []
    for pid in every_pid() if pids is None else pids:
        with suppress(*GONE, PermissionError):
            uid = owner(pid) or 0
            counts = exempt is None or (uid >= FIRST_ORDINARY_UID and uid not in exempt)
            if counts and time.monotonic() < deadline:
                tables.append((pid, *_descriptors(pid)))
    holders: dict[int, set[int]] = {}
    for pid, directory, descriptors in sorted(tables, key=lambda table: len(table[2])):
        for device in _devices(directory, descriptors, wanted, deadline):
            holders.setdefault(device, set()).add(pid)
    return holders


def _descriptors(pid: int) -> tuple[str, list[str]]:
    directory = f"/proc/{pid}"
    descriptors = os.listdir(f"{directory}/fd")
    if not descriptors:
        # When the main thread has exited, only the others show the table.
        directory = f"{directory}/task/{(os.listdir(f'{directory}/task') or [str(pid)])[-1]}"
        descriptors = os.listdir(f"{directory}/fd")
    return directory, descriptors


def _devices(directory: str, descriptors: list[str], wanted: set[int], deadline: float) -> set[int]:
    devices: set[int] = set()
    for descriptor in descriptors:
        if time.monotonic() > deadline:
            break
        device = lib.cgdev_char_device(f"{directory}/fd/{descriptor}".encode())
        if device not in wanted or device in devices:
            continue
        try:
            facts = read_bytes(f"{directory}/fdinfo/{descriptor}").split()
        except (*GONE, PermissionError):
            continue
        # Anyone can get an O_PATH descriptor for any device file, and it reaches no driver.
        if not int(facts[facts.index(b"flags:") + 1], 8) & os.O_PATH:
            devices.add(device)
    return devices


def may_lift_limits() -> bool:
    capabilities = read_text("/proc/self/status").partition("\nCapEff:")[2].split()[0]
    return bool(int(capabilities, 16) & CAP_SYS_RESOURCE)


def unlimit_locked_memory(pid: int, complain: Callable[[str], None] = warn) -> None:
    """RDMA pins the memory that it registers, and only root can raise the limit on that."""
    try:
        resource.prlimit(pid, resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
    except (OSError, ValueError) as error:
        try:
            hard = resource.prlimit(pid, resource.RLIMIT_MEMLOCK)[1]
            resource.prlimit(pid, resource.RLIMIT_MEMLOCK, (hard, hard))
            reached = f"; it is {hard >> 10} KiB"
        except (OSError, ValueError):
            reached = ""
        complain(f"cannot lift the locked-memory limit (memlock) for RDMA: {cause(error)}{reached}")
