"""Runs native code in a child process, where a crash or a hang costs only its answer."""

from __future__ import annotations

import json
import os
import select
import signal
import time

from cgdev.errors import NodeFaultError, cause_with_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn


def call(what: str, function: Callable[[], Any], seconds: float) -> Any:
    """Return the function's result, as JSON carries it, or raise NodeFaultError about `what`."""
    reader, writer = os.pipe()
    try:
        child = os.fork()
        if child == 0:
            _answer(function, writer)
        os.close(writer)
        writer = -1
        reply = _read(reader, time.monotonic() + seconds)
    finally:
        os.close(reader)
        if writer != -1:
            os.close(writer)
    if reply is None:
        os.kill(child, signal.SIGKILL)
        # A child stuck inside a driver may never die, so it gets a moment and no more.
        time.sleep(0.05)
    try:
        os.waitpid(child, os.WNOHANG if reply is None else 0)
    except ChildProcessError:
        pass  # The caller ignores SIGCHLD.
    if reply is None:
        raise NodeFaultError(f"{what} gave no answer in {seconds:g} s")
    try:
        succeeded, result = json.loads(reply)
    except ValueError:
        raise NodeFaultError(f"{what} crashed") from None
    if not succeeded:
        raise NodeFaultError(result)
    return result


def _answer(function: Callable[[], Any], writer: int) -> NoReturn:
    try:
        # Keep nothing of the parent's open: a stuck child must hold no lock and no pipe.
        os.dup2(writer, 3)
        null = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(null, stream)
        os.closerange(4, min(os.sysconf("SC_OPEN_MAX"), 1 << 16))
        try:
            reply = [True, function()]
        except Exception as error:
            reply = [False, cause_with_path(error)]
        with open(3, "wb") as pipe:
            pipe.write(json.dumps(reply).encode())
    finally:
        os._exit(0)


def _read(reader: int, deadline: float) -> bytes | None:
    waiter = select.poll()
    waiter.register(reader, select.POLLIN)
    chunks: list[bytes] = []
    while waiter.poll(max(0.0, deadline - time.monotonic()) * 1000):
        chunk = os.read(reader, 1 << 16)
        if not chunk:
            return b"".join(chunks)
        chunks.append(chunk)
    return None
