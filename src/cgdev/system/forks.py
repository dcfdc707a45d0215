"""Keeps cgdev's descriptors out of the children that a caller's other threads fork.

Such a child, a multiprocessing worker for one, never execs. It would hold a pipe's end or the
node's lock for as long as it lives.
"""

from __future__ import annotations

import _thread
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Starting a program takes milliseconds, unless its file server hangs. After this, others fork.
PATIENCE_SECONDS = 2.0

_gate = _thread.RLock()
# The descriptors that every forked child closes.
_private: dict[object, int] = {}


@contextmanager
def held_off() -> Iterator[None]:
    """No other thread forks meanwhile."""
    _register()
    try:
        _close_gate()
        yield
    finally:
        _open_gate()


@contextmanager
def open_privately(path: str, flags: int, mode: int) -> Iterator[int]:
    key = object()
    try:
        with held_off():
            _private[key] = os.open(path, flags, mode)
        yield _private[key]
    finally:
        with held_off():
            if key in _private:
                os.close(_private.pop(key))


@functools.cache
def _register() -> None:
    """Register at first use, because the fork handler that was registered last runs first.

    A thread that waited at the gate while holding logging's lock would stall cgdev's own fork.
    """
    os.register_at_fork(before=_close_gate, after_in_parent=_open_gate, after_in_child=_in_child)


def _close_gate() -> None:
    _gate.acquire(timeout=PATIENCE_SECONDS)


def _open_gate() -> None:
    with suppress(RuntimeError):  # `_close_gate` timed out, so this thread holds no lock.
        _gate.release()


def _in_child() -> None:
    global _gate  # noqa: PLW0603 - its holder may be a thread that the child does not have.
    _gate = _thread.RLock()
    while _private:
        os.close(_private.popitem()[1])
