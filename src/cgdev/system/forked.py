"""Runs native code in a child process, where a crash or a hang costs only its answer."""

from __future__ import annotations

import gc
import json
import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO, Any, NoReturn, TypeVar

from cgdev.errors import NodeFaultError, cause_with_path
from cgdev.system import forks, signals
from cgdev.system.files import closing
from cgdev.system.waiting import attempts

T = TypeVar("T")


class NoAnswerError(NodeFaultError):
    """The child hung or crashed."""


def call(what: str, function: Callable[[], Any], seconds: float | None) -> Any:
    """Return the function's result, as JSON carries it, or raise NodeFaultError about `what`."""
    return Call(what, function).result(seconds)


def call_for_each(
    what: str, function: Callable[[list[T]], list[Any]], items: list[T], seconds: float
) -> list[Any]:
    """One result for each item. None is for one on which the function hangs or crashes alone."""
    try:
        return list(call(what, lambda: function(items), seconds))
    except NoAnswerError as error:
        failure = error
    results = []
    for each in [Call(what, partial(function, [item])) for item in items if items[1:]]:
        try:
            results += each.result(seconds)
        except NodeFaultError:
            results.append(None)
    if all(result is None for result in results):
        raise failure
    return results


class Call:
    """Import what the function needs first: the child may inherit another thread's import lock."""

    def __init__(self, what: str, function: Callable[[], Any], detached: bool = False) -> None:
        """A `detached` child leads a new session, keeps its standard error, and outlives a wait
        that is interrupted."""
        self._what, self._started, self._is_detached = what, time.monotonic(), detached
        with forks.held_off():
            reader, writer = os.pipe()
            # As a file, so that it is closed even if no one asks for the result.
            self._reader = open(reader, "rb", buffering=0)  # noqa: SIM115
            with closing(writer):
                self._child = os.fork()
                if self._child == 0:
                    _answer(function, writer, detached)

    def result(self, seconds: float | None) -> Any:
        """`seconds` counts from the child's start."""
        try:
            with self._reader:
                reply = _read(self._reader, None if seconds is None else self._started + seconds)
        except BaseException:
            if not self._is_detached:
                self.cancel()
            raise
        if reply is None:
            self.cancel()
            raise NoAnswerError(f"{self._what} gave no answer in {seconds:g} s")
        with suppress(ChildProcessError):  # The caller ignores SIGCHLD, or reaps every child.
            os.waitpid(self._child, 0)
        try:
            succeeded, result = json.loads(reply)
        except ValueError:
            raise NoAnswerError(f"{self._what} crashed") from None
        if not succeeded:
            raise NodeFaultError(result)
        return result

    def cancel(self) -> None:
        self._reader.close()
        with suppress(ChildProcessError, ProcessLookupError):
            # A child stuck inside a driver may never die, so it gets a moment and no more.
            for _ in attempts(0.05, 0.001, 0.01):
                if os.waitpid(self._child, os.WNOHANG)[0]:
                    return
                os.kill(self._child, signal.SIGKILL)


def _answer(function: Callable[[], Any], writer: int, detached: bool) -> NoReturn:
    try:
        # The caller's files are closed below, and their numbers will be used again.
        gc.freeze()
        signal.set_wakeup_fd(-1)
        # Keep nothing of the parent's open: a stuck child must hold no lock and no pipe.
        os.dup2(writer, 3)
        os.set_inheritable(3, False)
        null = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1) if detached else (0, 1, 2):
            os.dup2(null, stream)
        os.closerange(4, min(os.sysconf("SC_OPEN_MAX"), 1 << 16))
        # Where the caller ignores it, no program's status could be had.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if detached:
            os.setsid()
        try:
            reply = [True, function()]
        except Exception as error:
            reply = [False, cause_with_path(error)]
        with open(3, "wb") as pipe:
            pipe.write(json.dumps(reply).encode() + b"\n")
    finally:
        os._exit(0)


def _read(reader: IO[bytes], deadline: float | None) -> bytes | None:
    """One line. The pipe's end comes late if a program that the child started has inherited it."""
    waiter = select.poll()
    waiter.register(reader, select.POLLIN)
    reply = bytearray()
    while not reply.endswith(b"\n"):
        signals.checkpoint()
        is_late = deadline is not None and time.monotonic() > deadline
        if waiter.poll(0 if is_late else 50):
            if not (chunk := reader.read(1 << 16)):
                break
            reply += chunk
        elif is_late:
            return None
    return bytes(reply)
