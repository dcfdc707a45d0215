"""Cached values, each stored with the key for which it is valid. Losing one does no harm."""

import json
import os
from contextlib import suppress
from typing import Any

from cgdev.system.files import make_directory, read_bytes, why_untrusted, write_atomically


def load(path: str, key: object) -> Any:
    """Return None unless root has saved a value for exactly this key."""
    try:
        # Check before opening: whoever can write to the directory could swap the file for a pipe.
        if any(why_untrusted(os.stat(part)) for part in (os.path.dirname(path), path)):
            return None
        kept = json.loads(read_bytes(path))
        return kept["value"] if kept["key"] == key else None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def save(path: str, key: object, value: object, mode: int = 0o644) -> None:
    with suppress(OSError):
        make_directory(os.path.dirname(path))
        if not why_untrusted(os.stat(os.path.dirname(path))):
            write_atomically(path, json.dumps({"key": key, "value": value}).encode(), mode=mode)
