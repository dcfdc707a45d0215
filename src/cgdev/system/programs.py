"""Runs another party's program as root, within limits of time and output."""

from __future__ import annotations

import os
import select
import signal
import stat
import time
from collections.abc import Mapping
from pathlib import Path

from cgdev.errors import ConfigError, NodeFaultError, cause
from cgdev.system import forked
from cgdev.system.files import why_untrusted

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MOST_OUTPUT, MOST_ERRORS = 4 << 20, 64 << 10


def trusted(path: str) -> str:
    """The real path of a program that the config names, if only root can have put it there."""
    real = os.path.realpath(path)
    try:
        status = os.stat(real)
        doubt = why_untrusted(status, strictly=True)
        if not (stat.S_ISREG(status.st_mode) and status.st_mode & 0o111):
            doubt = "it is not an executable file"
        # Whoever can write to a directory on the way can put another program in its place.
        for entry in (Path(path), *Path(path).parents, Path(real), *Path(real).parents):
            above = entry.parent.stat()
            is_kept = above.st_mode & stat.S_ISVTX and above.st_uid == entry.lstat().st_uid == 0
            if not (doubt or is_kept) and why_untrusted(above):
                doubt = f"as for {entry.parent}, {why_untrusted(above)}"
    except OSError as error:
        doubt = cause(error)
    if doubt:
        raise ConfigError(f"refusing to run {path}: {doubt}")
    return real


def run(
    command: list[str], seconds: float, given: bytes = b"", env: Mapping[str, str] | None = None
) -> bytes:
    """Its standard output, or NodeFaultError with the last line of its standard error."""
    name = os.path.basename(command[0])
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        # The kernel would throw its status away. A child can change that, and the caller not care.
        return os.fsencode(
            forked.call(name, lambda: os.fsdecode(run(command, seconds, given, env)), None)
        )
    pipes = [os.pipe() for _ in range(3)]
    theirs, ours = [pipes[0][0], pipes[1][1], pipes[2][1]], [pipes[0][1], pipes[1][0], pipes[2][0]]
    try:
        try:
            pid = os.posix_spawn(
                command[0],
                command,
                {"PATH": PATH, "LANG": "C"} if env is None else env,
                file_actions=[(os.POSIX_SPAWN_DUP2, end, n) for n, end in enumerate(theirs)],
                # A group of its own, so that what it started can be ended with it.
                setpgroup=0,
                setsigmask=(),
                setsigdef=(signal.SIGPIPE, signal.SIGTERM, signal.SIGINT),
            )
        except OSError as error:
            raise NodeFaultError(f"cannot run {command[0]}: {cause(error)}") from None
        finally:
            for end in theirs:
                os.close(end)
        try:
            status, output, errors = _converse(pid, ours, given, time.monotonic() + seconds)
        except BaseException as error:
            os.killpg(pid, signal.SIGKILL)
            time.sleep(0.05)  # One that is stuck inside a driver may never die.
            os.waitpid(pid, os.WNOHANG)
            if isinstance(error, TimeoutError):
                raise NodeFaultError(f"{name} did not finish in {seconds:g} s") from None
            if isinstance(error, OverflowError):
                raise NodeFaultError(f"{name} wrote more than {MOST_OUTPUT >> 20} MiB") from None
            raise
    finally:
        for end in ours:
            if end != -1:
                os.close(end)
    if status:
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        said = os.fsdecode(errors.strip() or output[-MOST_ERRORS:].strip()).splitlines()[-1:]
        raise NodeFaultError(": ".join([f"{name} {how}", *(line[:300] for line in said)]))
    return output


def _converse(pid: int, ends: list[int], given: bytes, deadline: float) -> tuple[int, bytes, bytes]:
    """It is the exit that ends the talk: a daemon that the program started may keep the pipes."""
    waiter, kept = select.poll(), {ends[1]: bytearray(), ends[2]: bytearray()}
    for end, event in zip(ends, (select.POLLOUT, select.POLLIN, select.POLLIN)):
        os.set_blocking(end, False)
        waiter.register(end, event)
    status, pause = None, 0.25
    while True:
        events = waiter.poll(pause if status is None else 0)
        pause = min(2 * pause, 50)
        for end, _ in events:
            if end in kept:
                chunk = os.read(end, 1 << 16)
                kept[end] += chunk
                pause = 0.25
                if not chunk:
                    waiter.unregister(end)
                continue
            try:
                given = given[os.write(end, given) :]
            except BrokenPipeError:
                given = b""
            if not given:
                waiter.unregister(end)
                os.close(end)
                ends[0] = -1
        del kept[ends[2]][:-MOST_ERRORS]
        if len(kept[ends[1]]) > MOST_OUTPUT:
            raise OverflowError
        if time.monotonic() > deadline:
            raise TimeoutError
        if status is not None and not events:
            os.waitpid(pid, 0)
            return status, bytes(kept[ends[1]]), bytes(kept[ends[2]])
        # It is left a zombie until the end, so that its group's id stays its own.
        if exited := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            status = exited.si_status if exited.si_code == os.CLD_EXITED else -exited.si_status
