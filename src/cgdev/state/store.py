"""The state directories: versioned JSON files that all can read."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from cgdev.errors import NodeFaultError, cause, failing_as
from cgdev.system import serial
from cgdev.system.files import make_directory, read_bytes, why_untrusted, write_atomically

T = TypeVar("T")

RUN_DIRECTORY = "/run/cgdev"
LIB_DIRECTORY = "/var/lib/cgdev"
FORMAT = 2


class DamagedError(NodeFaultError):
    """A state file is not what any cgdev wrote."""


def load(
    path: str, parse: Callable[[dict[str, Any]], T], remedy: str, is_pure: bool = False
) -> T | None:
    """Read a state file. Only one that is absent gives None: a damaged one is never "empty".

    `parse` is given every format up to today's, and passes over the keys that it does not know.
    If it `is_pure`, its result is used again for the same content, and must not be changed.
    """
    try:
        content = read_bytes(path)
        require_trust(path)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise NodeFaultError(f"cannot read {path}: {cause(error)}") from None
    try:
        result: T = (_parse_once if is_pure else _parse)(path, content, parse)
        return result
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged ({cause(error)}); {remedy}") from None


def _parse(path: str, content: bytes, parse: Callable[[dict[str, Any]], Any]) -> Any:
    document = json.loads(content)
    if document["format"] > FORMAT:
        raise NodeFaultError(
            f"{path} has format {document['format']}, which a newer cgdev wrote; upgrade this one"
        )
    return parse(document)


_parse_once = functools.lru_cache(maxsize=4)(_parse)


def save(
    path: str,
    document: dict[str, Any],
    *,
    sync: bool = False,
    backup: str = "",
    earlier: dict[str, Any] | None = None,
) -> None:
    """Replace a state file, and before it its `backup`, unless that would change nothing.

    The caller holds the lock. Keys that only a later release knows stay as they are. A caller
    that has read the file passes what it held as `earlier`.
    """
    before = dict.fromkeys(filter(None, (backup, path)), b"")
    for each in before:
        with suppress(OSError):
            before[each] = read_bytes(each)
    if earlier is None:
        earlier = {}
        with suppress(ValueError, TypeError, RecursionError):
            earlier = {**json.loads(before[path])}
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
