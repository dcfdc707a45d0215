"""Defers the caller's signal handlers, which Python would run between any two instructions.

A handler that raises, as Ctrl-C's does, would skip a `close` or an unlock. A handler that calls
cgdev would wait for a lock that its own thread holds. A signal mask is not enough: another thread
takes the signal, and the handler still runs in the main thread.
"""

from __future__ import annotations

# The wrapper's enums would add a tenth to a library call's time.
import _signal as signal  # type: ignore[import-not-found]
import _thread
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from cgdev._linux import ffi, lib

STOPS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)

# The caller's handlers, by the signals for which `_record` stands in.
_handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
_pending: set[int] = set()
# The `firmly` of each `deferred` block that the main thread is in.
_blocks: list[bool] = []


@contextmanager
def deferred(firmly: bool = False) -> Iterator[None]:
    """Handlers run after the block, or at a `checkpoint` in it.

    With `firmly`, checkpoints run no handler, and the signals that stop a process wait too.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ()) if firmly else None
    depth, is_main = len(_blocks), _is_main_thread()
    try:
        if is_main:
            _blocks.append(firmly)
            if not depth:
                _replace_handlers()
        if firmly:
            signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
        yield
    finally:
        if firmly:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if is_main:
            del _blocks[depth:]
            try:
                if not depth:
                    _restore_handlers()
            finally:
                checkpoint()


def checkpoint() -> None:
    """Run the handlers that are due. Every wait calls this, where an exception is safe."""
    if _pending and _is_main_thread() and not any(_blocks):
        number = _pending.pop()
        try:
            _handlers[number](number, sys._getframe())
        finally:
            checkpoint()


def _is_main_thread() -> bool:
    return _thread.get_native_id() == os.getpid()


def _record(number: int, frame: FrameType | None) -> None:
    if _blocks:
        _pending.add(number)
    else:  # An exception cut `_restore_handlers` short.
        _handlers[number](number, frame)


def _replace_handlers() -> None:
    for number in range(1, signal.NSIG):
        if callable(handler := signal.getsignal(number)) and handler is not _record:
            _handlers[number] = handler
            _set_handler(number, _record)


def _restore_handlers() -> None:
    for number, handler in list(_handlers.items()):
        if signal.getsignal(number) is _record:
            _set_handler(number, handler)


def _set_handler(number: int, handler: object) -> None:
    """Change only Python's table. The kernel keeps its flags, and any handler that C code set."""
    action = ffi.new("struct sigaction *")
    lib.sigaction(number, ffi.NULL, action)
    try:
        with suppress(ValueError):  # An embedded Python, whose main thread is another.
            signal.signal(number, handler)
    finally:
        lib.sigaction(number, action, ffi.NULL)


def _in_child() -> None:
    _blocks.clear()
    _pending.clear()
    _restore_handlers()


os.register_at_fork(after_in_child=_in_child)
