"""Asks the kernel what a process may open. access(2) runs every filter, but calls no driver."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable
from typing import TypeVar

from cgdev._linux import ffi, lib
from cgdev.cgroups import tree
from cgdev.errors import NodeFaultError
from cgdev.system import forked
from cgdev.system.accounts import Account

T = TypeVar("T")

# A time limit, because the probe freezes if it joins a frozen cgroup.
SECONDS = 3
OPENS, DENIED = "ok", "EPERM"


def answer(path: str, mode: int) -> str:
    """OPENS, DENIED by a filter, or another errno's name, such as EACCES for the file's mode.

    F_OK goes first: no file mode hides its answer, and cgdev's filter does not count it.
    """
    first = access(path, os.F_OK)
    return access(path, mode) if mode and first == OPENS else first


def access(path: str, mode: int) -> str:
    return OPENS if lib.access(os.fsencode(path), mode) == 0 else errno.errorcode[ffi.errno]


def inside(cgroups: Iterable[str], account: Account | None, question: Callable[[], T]) -> T:
    """Call `question` in a child that has joined these cgroups and has the account's real ids."""

    def ask() -> T:
        for cgroup in cgroups:
            tree.enter(cgroup, os.getpid())
        if account:
            os.setgroups(account.groups)
            # With root's effective ids, the user cannot trace this child.
            os.setresgid(account.gid, 0, 0)
            os.setresuid(account.uid, 0, 0)
        return question()

    result: T = forked.call("the probe", ask, SECONDS)
    return result


def open_in(questions: dict[str, list[str]]) -> dict[str, list[str]]:
    """For each cgroup, which of the given device files root may read or write inside it."""

    def visit() -> dict[str, list[str]]:
        found = {}
        for cgroup, paths in questions.items():
            try:
                tree.enter(cgroup, os.getpid())
            except NodeFaultError:
                if os.path.exists(cgroup):
                    raise
                continue  # The cgroup's job has just ended.
            modes = (os.R_OK, os.W_OK)
            found[cgroup] = [p for p in paths if any(access(p, m) == OPENS for m in modes)]
        return found

    return inside([], None, visit) if questions else {}
