"""The process of a job that `cgdev selftest` runs: it uses a vendor's runtime, and reports."""

from __future__ import annotations

import os
import select
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from cgdev._linux import lib
from cgdev.cgroups import tree
from cgdev.errors import NodeFaultError
from cgdev.hardware.providers.runtimes import AbsentError, Runtime, Seen
from cgdev.system import accounts, forked
from cgdev.system.accounts import Account

# A card with no persistence daemon takes many seconds to start.
SECONDS = 60.0
SIZE = 1 << 20


class Outcome(NamedTuple):
    """As far as the process has come."""

    # Why the runtime's library cannot be used.
    absent: str | None = None
    seen: list[Seen] | None = None
    wrong_bytes: int | None = None
    failure: str | None = None
    # It has hung or crashed.
    is_lost: bool = False


def run(
    runtime: Runtime,
    cgroup: str | None,
    account: Account,
    variables: Mapping[str, str],
    copies: bool,
    is_wanted: Callable[[], bool],
) -> Outcome:
    """The process is killed as soon as its outcome is no longer wanted."""
    parent = os.getpid()

    def steps() -> Iterator[dict[str, Any]]:
        _become(cgroup, account, variables, parent)
        try:
            runtime.load()
            seen = runtime.devices()
        except AbsentError as error:
            yield {"absent": str(error)}
            return
        yield {"seen": seen}
        yield {"wrong_bytes": _round_trip(runtime) if copies and len(seen) == 1 else 0}

    call, deadline = forked.Call("it", steps, streams=True), time.monotonic() + SECONDS
    outcome = Outcome()
    try:
        while outcome.absent is None and outcome.wrong_bytes is None:
            if call.has_reply or call.has_ended:
                outcome = _with(outcome, call.take())
            elif time.monotonic() > deadline or not is_wanted():
                return outcome._replace(failure=f"it gave no answer in {SECONDS:g} s", is_lost=True)
            elif select.select([call.reader], [], [], 0.1)[0]:
                call.receive()
    except NodeFaultError as error:
        return outcome._replace(failure=str(error), is_lost=isinstance(error, forked.NoAnswerError))
    finally:
        call.cancel()
    return outcome


def _with(outcome: Outcome, news: dict[str, Any]) -> Outcome:
    if "seen" in news:
        return outcome._replace(seen=[Seen(*each) for each in news["seen"]])
    return outcome._replace(**news)


def _become(
    cgroup: str | None, account: Account, variables: Mapping[str, str], parent: int
) -> None:
    """With no exec, the user need not be able to read cgdev's Python, and cannot trace this."""
    if cgroup:
        tree.enter(cgroup, os.getpid())
    os.environ.clear()
    os.environ.update(variables, HOME=account.home, USER=account.name, LOGNAME=account.name)
    os.chdir("/")
    accounts.become(account.uid, account.gid, account.groups)
    # A change of ids clears this.
    lib.cgdev_signal_at_parents_death(signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _round_trip(runtime: Runtime) -> int:
    sent, received = bytearray(os.urandom(SIZE)), bytearray(SIZE)
    runtime.round_trip(runtime.ffi.from_buffer(sent), runtime.ffi.from_buffer(received), SIZE)
    return 0 if sent == received else sum(map(int.__ne__, sent, received))
