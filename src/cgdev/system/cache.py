"""Answers that are slow to work out, each kept with the key that it holds for. Any can be lost."""

from __future__ import annotations

import os

from cgdev.system import codec
from cgdev.system.files import make_directory, read_bytes, why_untrusted, write_atomically

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def load(path: str, key: object) -> Any:
    """None unless root has kept an answer for this very key."""
    try:
        # Before it is opened: in a directory that others can write, it could be swapped for a pipe.
        if any(why_untrusted(os.stat(part)) for part in (os.path.dirname(path), path)):
            return None
        kept = codec.loads(read_bytes(path))
        return kept["value"] if kept["key"] == key else None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def save(path: str, key: object, value: object, mode: int = 0o644) -> None:
    try:
        make_directory(os.path.dirname(path))
        if why_untrusted(os.stat(os.path.dirname(path))):
            return
        # Writers do not hold the lock, so each drafts under a name of its own.
        draft = f"{path}.{os.getpid()}"
        write_atomically(draft, codec.dumps({"key": key, "value": value}), mode=mode)
        os.rename(draft, path)
    except OSError:
        pass  # The next command is slower, and no less right.
