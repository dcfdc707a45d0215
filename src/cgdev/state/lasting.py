"""A state file in /var/lib, with a stand-in in /run for as long as /var cannot be written."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from cgdev.errors import NodeFaultError, failing_as
from cgdev.state import store

T = TypeVar("T")
REMEDY = "run cgdev check --repair, which sets it aside"


class LastingFile:
    """Whoever changes it holds the lock."""

    def __init__(self, name: str, lib_directory: str, run_directory: str) -> None:
        self.path = f"{lib_directory}/{name}.json"
        self._stand_in = f"{run_directory}/{name}-unsaved.json"

    @property
    def is_unsaved(self) -> bool:
        return os.path.exists(self._stand_in)

    def load(self, parse: Callable[[dict[str, Any]], T]) -> T | None:
        """`parse` is a pure function, whose result no one changes."""
        found = store.load(self._stand_in, parse, REMEDY, is_pure=True)
        return store.load(self.path, parse, REMEDY, is_pure=True) if found is None else found

    def save(self, document: dict[str, Any]) -> None:
        try:
            store.save(self.path, document, sync=True)
        except NodeFaultError:
            store.save(self._stand_in, document)
            return
        if self.is_unsaved:
            with failing_as(f"cannot remove {self._stand_in}"):
                os.unlink(self._stand_in)

    def catch_up(self) -> None:
        """Write the stand-in's content to /var, if that can be done by now."""
        if document := store.load(self._stand_in, dict, REMEDY):
            self.save(document)

    def set_aside(self, why: str) -> str:
        """Returns where the file in use is now. A `save` must follow, in case /var is read-only."""
        path = self._stand_in if self.is_unsaved else self.path
        kept = f"{path}.{why}-{os.urandom(4).hex()}"
        with suppress(OSError):
            os.rename(path, kept)
            return kept
        return path
