"""Reads and replaces a bundle's config.json, keeping its owner and mode. Any user may own it."""

import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from cgdev.errors import BadInputError, cause
from cgdev.system.files import closing, write_atomically

NAME = "config.json"
MOST_BYTES = 16 << 20


def edit(bundle: str, change: Callable[[dict[str, Any]], None]) -> None:
    """The file is replaced in one step, or not at all. No link in the bundle is followed."""
    path, step = os.path.join(bundle, NAME), "read"
    try:
        flags = os.O_RDONLY | os.O_DIRECTORY
        with closing(os.open(bundle, flags)) as directory, _open(directory) as file:
            content = file.read(MOST_BYTES)
            spec = _parse(content)
            change(spec)
            if spec != _parse(content):
                step = "write"
                # By its descriptor, as the bundle's owner may have swapped the directory since.
                pinned = f"/proc/self/fd/{directory}/{NAME}"
                write_atomically(pinned, _format(spec), sync=True, like=file.fileno())
    except OSError as error:
        raise BadInputError(f"cannot {step} {path}: {cause(error)}") from None
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"cannot use {path}: {error}") from None


@contextmanager
def _open(directory: int) -> Iterator[BinaryIO]:
    if stat.S_ISLNK(os.lstat(NAME, dir_fd=directory).st_mode):
        raise ValueError("it is a symbolic link; name the bundle that holds the file itself")
    with open(os.open(NAME, os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory), "rb") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_size > MOST_BYTES:
            raise ValueError(f"it is not a regular file of up to {MOST_BYTES >> 20} MiB")
        yield file


def _parse(content: bytes) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(table := dict(pairs)) < len(pairs):
            raise ValueError("an object has a key twice, and an edit would lose one of them")
        return table

    def refuse(constant: str) -> None:
        raise ValueError(f"it is not JSON: it has {constant}")

    try:
        spec = json.loads(content, object_pairs_hook=unique, parse_constant=refuse)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error}") from None
    if not (isinstance(spec, dict) and "ociVersion" in spec):
        raise ValueError("it is no OCI runtime spec, as it has no ociVersion")
    return spec


def _format(spec: dict[str, Any]) -> bytes:
    text = json.dumps(spec, indent="\t", ensure_ascii=False, allow_nan=False)
    return (text + "\n").encode(errors="backslashreplace")
