"""The process of a job that `cgdev selftest` runs: it uses a vendor's runtime, and reports."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from cgdev._linux import lib
from cgdev.errors import NodeFaultError
from cgdev.hardware.providers.runtimes import AbsentError, Runtime, Seen
from cgdev.hardware.providers.runtimes.ascendcl import AscendCl
from cgdev.hardware.providers.runtimes.cuda import Cuda
from cgdev.hardware.providers.runtimes.hip import Hip
from cgdev.hardware.providers.runtimes.level_zero import LevelZero
from cgdev.jobs import spawn
from cgdev.system import forked
from cgdev.system.accounts import Account

# A card with no persistence daemon takes many seconds to start.
SECONDS = 60.0
SIZE = 1 << 20
RUNTIMES = {runtime.name: runtime for runtime in (AscendCl, Cuda, Hip, LevelZero)}


class Outcome(NamedTuple):
    """What the process reported before it finished or failed."""

    # Why the runtime's library cannot be used.
    absent: str | None = None
    seen: list[Seen] | None = None
    wrong_bytes: int | None = None
    failure: str | None = None
    # The process has hung or crashed.
    is_lost: bool = False


def run(
    runtime: Runtime,
    cgroup: str | None,
    account: Account,
    variables: Mapping[str, str],
    copies: bool,
    command_pid: int,
) -> Outcome:
    """The process is killed as soon as the command that started this worker is gone."""
    parent = os.getpid()

    def steps() -> Iterator[dict[str, Any]]:
        # With no exec, the user needs no access to cgdev's Python, and cannot trace this process.
        os.environ.clear()
        os.environ.update({**variables, **account.variables})
        os.chdir("/")
        spawn.enter_as(cgroup, account.uid, account.gid, account.groups)
        # This comes last, because a change of ids clears it.
        lib.cgdev_signal_at_parents_death(signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
        try:
            runtime.load()
            seen = runtime.devices()
        except AbsentError as error:
            yield {"absent": str(error)}
            return
        yield {"seen": seen}
        yield {"wrong_bytes": _round_trip(runtime) if copies and len(seen) == 1 else 0}

    seen = None
    try:
        replies = forked.stream("it", steps, SECONDS, lambda: os.getppid() == command_pid)
        with closing(replies):
            if "absent" in (first := next(replies)):
                return Outcome(**first)
            seen = [Seen(*device) for device in first["seen"]]
            return Outcome(seen=seen, **next(replies))
    except NodeFaultError as error:
        is_lost = isinstance(error, forked.NoAnswerError)
        return Outcome(seen=seen, failure=str(error), is_lost=is_lost)


def _round_trip(runtime: Runtime) -> int:
    sent, received = bytearray(os.urandom(SIZE)), bytearray(SIZE)
    runtime.round_trip(runtime.ffi.from_buffer(sent), runtime.ffi.from_buffer(received), SIZE)
    return 0 if sent == received else sum(map(int.__ne__, sent, received))
