"""The state directories: versioned JSON files that all can read, and a lock that only root can."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from cgdev.errors import BusyError, NodeFaultError, cause, failing_as
from cgdev.system import serial
from cgdev.system.files import closing, make_directory, read_bytes, why_untrusted, write_atomically
from cgdev.system.waiting import attempts

T = TypeVar("T")

RUN_DIRECTORY = "/run/cgdev"
LIB_DIRECTORY = "/var/lib/cgdev"
FORMAT = 2
LOCK_SECONDS = 15.0


class DamagedError(NodeFaultError):
    """A state file is not what any cgdev wrote."""


def load(path: str, parse: Callable[[dict[str, Any]], T], remedy: str) -> T | None:
    """Read a state file. Only one that is absent gives None: a damaged one is never "empty".

    `parse` is given every format up to today's, and passes over the keys that it does not know.
    """
    try:
        content = read_bytes(path)
        require_trust(path)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise NodeFaultError(f"cannot read {path}: {cause(error)}") from None
    try:
        document = json.loads(content)
        if document["format"] > FORMAT:
            raise NodeFaultError(
                f"{path} has format {document['format']}, which a newer cgdev wrote; "
                "upgrade this one"
            )
        return parse(document)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged ({cause(error)}); {remedy}") from None


def save(path: str, document: dict[str, Any], *, sync: bool = False, backup: str = "") -> None:
    """Replace a state file, and before it its `backup`, unless that would change nothing.

    The caller holds the lock. Keys that only a later release knows stay as they are.
    """
    before = dict.fromkeys(filter(None, (backup, path)), b"")
    earlier: dict[str, Any] = {}
    for each in before:
        with suppress(OSError, ValueError, AttributeError, RecursionError):
            before[each] = read_bytes(each)
            if not earlier and (old := json.loads(before[each])).get("boot") == document.get(
                "boot"
            ):
                earlier = old
    merged = {**earlier, "format": FORMAT, **serial.dump(document, earlier)}
    content = json.dumps(merged).encode() + b"\n"
    for each in (each for each in before if before[each] != content):
        with failing_as(f"cannot write {each}"):
            make_directory(os.path.dirname(each))
            write_atomically(each, content, sync=sync, locked=True)


def require_trust(path: str) -> None:
    for part in (os.path.dirname(path), path):
        doubt = why_untrusted(os.stat(part))
        if doubt:
            raise NodeFaultError(f"refusing the state in {part}: {doubt}")


@contextmanager
def lock(directory: str) -> Iterator[None]:
    """Excludes other writers. Whoever can open a file can lock it, so only root can open this."""
    path = f"{directory}/lock"
    with ExitStack() as stack:
        with failing_as("cannot lock the ledger", with_path=True):
            make_directory(directory)
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
            descriptor = stack.enter_context(closing(os.open(path, flags, 0o600)))
            require_trust(path)
            if os.fstat(descriptor).st_mode & 0o077:
                os.fchmod(descriptor, 0o600)  # A chmod -R has reached it.
            _wait(descriptor, path)
        # Closing is not enough where another thread has forked meanwhile.
        stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


def _wait(descriptor: int, path: str) -> None:
    # flock has no time limit of its own, and a library cannot borrow SIGALRM.
    for _ in attempts(LOCK_SECONDS, 0.0005, 0.01):
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    raise BusyError(f"another command has held {path} for {LOCK_SECONDS:g} s; lslocks shows which")
