"""Runs native code in a child process, where a crash or a hang costs only its answer."""

from __future__ import annotations

import json
import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

from cgdev.errors import NodeFaultError, cause_with_path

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
    def __init__(self, what: str, function: Callable[[], Any], detached: bool = False) -> None:
        """A `detached` child leads a new session, and keeps its standard error."""
        self._what, self._started = what, time.monotonic()
        self._reader, writer = os.pipe()
        try:
            self._child = os.fork()
            if self._child == 0:
                _answer(function, writer, detached)
        except BaseException:
            os.close(self._reader)
            raise
        finally:
            os.close(writer)

    def result(self, seconds: float | None) -> Any:
        """`seconds` counts from the child's start."""
        try:
            reply = _read(self._reader, None if seconds is None else self._started + seconds)
        finally:
            os.close(self._reader)
        if reply is None:
            os.kill(self._child, signal.SIGKILL)
            # A child stuck inside a driver may never die, so it gets a moment and no more.
            time.sleep(0.05)
        with suppress(ChildProcessError):  # The caller ignores SIGCHLD.
            os.waitpid(self._child, os.WNOHANG if reply is None else 0)
        if reply is None:
            raise NoAnswerError(f"{self._what} gave no answer in {seconds:g} s")
        try:
            succeeded, result = json.loads(reply)
        except ValueError:
            raise NoAnswerError(f"{self._what} crashed") from None
        if not succeeded:
            raise NodeFaultError(result)
        return result


def _answer(function: Callable[[], Any], writer: int, detached: bool) -> NoReturn:
    try:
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
            pipe.write(json.dumps(reply).encode())
    finally:
        os._exit(0)


def _read(reader: int, deadline: float | None) -> bytes | None:
    waiter = select.poll()
    waiter.register(reader, select.POLLIN)
    chunks: list[bytes] = []
    while waiter.poll(None if deadline is None else max(0.0, deadline - time.monotonic()) * 1000):
        chunk = os.read(reader, 1 << 16)
        if not chunk:
            return b"".join(chunks)
        chunks.append(chunk)
    return None
