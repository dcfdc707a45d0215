"""The state directories: versioned JSON files that all can read, and a lock that only root can."""

from __future__ import annotations

import fcntl
import os
import time

from cgdev.errors import BusyError, NodeFaultError, cause, cause_with_path
from cgdev.system import codec
from cgdev.system.files import make_directory, read_bytes, why_untrusted, write_atomically

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    T = TypeVar("T")

RUN_DIRECTORY = "/run/cgdev"
LIB_DIRECTORY = "/var/lib/cgdev"
FORMAT = 1
LOCK_SECONDS = 15.0


class DamagedError(NodeFaultError):
    """A state file is not what any cgdev wrote."""


def load(path: str, parse: Callable[[dict[str, Any]], T], remedy: str) -> T | None:
    """Read a state file. Only one that is absent gives None: a damaged one is never "empty"."""
    try:
        content = read_bytes(path)
        _insist_on_trust(path)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise NodeFaultError(f"cannot read {path}: {cause(error)}") from None
    try:
        document = codec.loads(content)
        if document["format"] > FORMAT:
            raise NodeFaultError(
                f"{path} has format {document['format']}, which a newer cgdev wrote; "
                "upgrade this one"
            )
        return parse(document)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged ({cause(error)}); {remedy}") from None


def save(path: str, document: dict[str, Any], *, sync: bool = False, twin: str = "") -> None:
    """Replace a state file, and before it its `twin`, if it has one. The caller holds the lock."""
    content = codec.dumps({"format": FORMAT, **document}) + b"\n"
    for each in filter(None, (twin, path)):
        try:
            make_directory(os.path.dirname(each))
            write_atomically(each, content, sync=sync)
        except OSError as error:
            raise NodeFaultError(f"cannot write {each}: {cause(error)}") from None


def _insist_on_trust(path: str) -> None:
    for part in (os.path.dirname(path), path):
        doubt = why_untrusted(os.stat(part))
        if doubt:
            raise NodeFaultError(f"refusing the state in {part}: {doubt}")


class Lock:
    """Excludes other writers. Whoever can open a file can lock it, so only root can open this."""

    def __init__(self, directory: str) -> None:
        self._path = f"{directory}/lock"

    def __enter__(self) -> None:
        try:
            make_directory(os.path.dirname(self._path))
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                _insist_on_trust(self._path)
                if os.fstat(self._descriptor).st_mode & 0o077:
                    os.fchmod(self._descriptor, 0o600)  # A chmod -R has reached it.
                self._wait()
            except BaseException:
                os.close(self._descriptor)
                raise
        except OSError as error:
            raise NodeFaultError(f"cannot lock the ledger: {cause_with_path(error)}") from None

    def _wait(self) -> None:
        # flock has no time limit of its own, and a library cannot borrow SIGALRM.
        deadline = time.monotonic() + LOCK_SECONDS
        pause = 0.0005
        while True:
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise BusyError(
                        f"another command has held {self._path} for {LOCK_SECONDS:g} s; "
                        "lslocks shows which"
                    ) from None
            time.sleep(pause)
            pause = min(2 * pause, 0.01)

    def __exit__(self, *exception: object) -> None:
        # Closing is not enough where another thread has forked meanwhile.
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        os.close(self._descriptor)
