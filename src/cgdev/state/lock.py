"""The node's lock, which excludes other writers. Only root may open the file, and so lock it.

The lock is an flock. Waiters queue for it with tickets: each holds a read lock on the byte at its
ticket's number, which the kernel drops if the waiter dies. The file holds the last ticket served.
The queue only says whose turn it is, so a stopped waiter delays the others only briefly.
"""

from __future__ import annotations

import _thread
import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from cgdev.errors import BusyError, failing_as, warnings_held
from cgdev.state.store import require_trust
from cgdev.system import forks, processes, signals
from cgdev.system.files import make_directory, read_text

# A wait fails when no one has got the lock for this long.
STALL_SECONDS = 15.0
# Each place in the queue adds this much to the wait before trying out of turn, and to each pause.
TURN_SECONDS, PAUSE_SECONDS = 0.25, 0.0005
LONGEST_TURN, LONGEST_PAUSE = 2.0, 0.1
FLOCK, TICKET = struct.Struct("hhqqi4x"), struct.Struct("=I")

# The descriptor of each thread that has the lock.
_holders: dict[tuple[int, int], int] = {}


@contextmanager
def hold(directory: str) -> Iterator[None]:
    """Hold the lock, and defer signals and warnings. Do nothing in the block that can hang."""
    path = f"{directory}/lock"
    with warnings_held(), signals.deferred(), ExitStack() as stack:
        with failing_as("cannot lock the ledger", with_path=True):
            # Retry if the file was removed meanwhile, or two commands could both hold a lock.
            while (descriptor := _acquire(path, stack)) is None:
                stack.close()
        _holders[_caller()] = descriptor
        stack.callback(_holders.pop, _caller(), None)
        yield


def is_held() -> bool:
    """Does the calling thread hold the lock?"""
    return _caller() in _holders


def require_intact() -> None:
    """Fail if the lock file was removed: another command could lock a new one and write too."""
    if is_held() and not os.fstat(_holders[_caller()]).st_nlink:
        raise BusyError("the state files were removed while they were being changed; try again")


def _caller() -> tuple[int, int]:
    return os.getpid(), _thread.get_ident()


def _acquire(path: str, stack: ExitStack) -> int | None:
    make_directory(os.path.dirname(path))
    # This stack exits last, so that no signal takes effect before the file is closed.
    signal_stack = stack.enter_context(ExitStack())
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    descriptor = stack.enter_context(forks.open_privately(path, flags, 0o600))
    try:
        require_trust(path)
    except FileNotFoundError:
        return None
    if os.fstat(descriptor).st_mode & 0o077:
        os.fchmod(descriptor, 0o600)  # Undo a chmod -R, which would let any user take the lock.
    # Unlock explicitly: a child that another thread has forked shares the file until its exec.
    stack.callback(_let_go, descriptor)
    ticket = _take_ticket(descriptor)
    for _ in _turns(descriptor, ticket):
        signal_stack.enter_context(signals.deferred(firmly=True))
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with suppress(OSError):  # A full /run must not stop reading or killing.
                os.pwrite(descriptor, TICKET.pack(ticket % (1 << 32)), 0)
            return descriptor if os.fstat(descriptor).st_nlink else None
        signal_stack.close()
    raise BusyError(f"{_holder(descriptor)} has held {path} for {STALL_SECONDS:g} s")


def _let_go(descriptor: int) -> None:
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        _lock_bytes(descriptor, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, 0)


def _take_ticket(descriptor: int) -> int:
    """Two waiters that arrive together may take the same ticket, and then share a turn."""
    ticket = _served(descriptor) + 1
    while taken := _any_ticket(descriptor, ticket):
        ticket = taken + 1
    _lock_bytes(descriptor, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, ticket, 1)
    return ticket


def _turns(descriptor: int, ticket: int) -> Iterator[None]:
    """Yields whenever this waiter may try the lock, and ends when the queue has stalled."""
    served, moved = _served(descriptor), time.monotonic()
    while True:
        # Read the time first, so that a waiter that was stopped sees the queue's progress.
        now = time.monotonic()
        if (latest := _served(descriptor)) != served:
            served, moved = latest, now
        ahead = ticket > served + 1 and _any_ticket(descriptor, served + 1, ticket - served - 1)
        places = ticket - ahead if ahead else 0
        if now - moved >= min(TURN_SECONDS * places, LONGEST_TURN, STALL_SECONDS):
            yield
        if now - moved >= STALL_SECONDS:
            return
        time.sleep(min(LONGEST_PAUSE, PAUSE_SECONDS * (1 + places) + (now - moved) / 10))
        signals.checkpoint()


def _served(descriptor: int) -> int:
    return int(TICKET.unpack(os.pread(descriptor, TICKET.size, 0).ljust(TICKET.size, b"\0"))[0])


def _any_ticket(descriptor: int, first: int, count: int = 0) -> int | None:
    """Another waiter's ticket among the `count` from `first` on. A count of 0 has no limit."""
    kind, _, start, _, _ = _lock_bytes(descriptor, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, first, count)
    return None if kind == fcntl.F_UNLCK or start < first else start


def _lock_bytes(
    descriptor: int, command: int, kind: int, first: int, count: int
) -> tuple[int, ...]:
    return FLOCK.unpack(fcntl.fcntl(descriptor, command, FLOCK.pack(kind, 0, first, count, 0)))


def _holder(descriptor: int) -> str:
    status = os.fstat(descriptor)
    file = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
    for _, kind, _, _, pid, locked, *_ in map(str.split, read_text("/proc/locks").splitlines()):
        if (kind, locked) == ("FLOCK", file) and int(pid) > 0:
            return processes.label(int(pid))
    return "another command"
