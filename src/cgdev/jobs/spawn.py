"""Starts a program inside a job. The child moves itself in between its fork and its exec."""

from __future__ import annotations

import grp
import mmap
import os
import subprocess
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from cgdev.cgroups import tree
from cgdev.context import Context
from cgdev.errors import BadInputError, CgdevError, NodeFaultError, cause, warn
from cgdev.jobs import confine
from cgdev.state.lease import Lease
from cgdev.system import accounts, forks, processes, signals

# The gid of a uid that has no account. This is the kernel's own number for "no group".
NO_GROUP = 65534


def enter_as(
    cgroup: str | None, uid: int | None, gid: int | None, groups: list[int] | None
) -> None:
    """In a child: enter the job's cgroup while still root, and then become the user."""
    if cgroup:
        tree.enter(cgroup, os.getpid())
    accounts.become(uid, gid, groups)


def environ(lease: Lease, base: Mapping[Any, Any] | None) -> dict[str, str]:
    given = os.environ if base is None else base
    own = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
    return lease.env.applied_to(own)


def popen(
    context: Context, job: str, token: str, args: Any, options: dict[str, Any]
) -> tuple[Lease, subprocess.Popen[Any]]:
    child = None
    try:
        with signals.deferred():
            lease, child = _start(context, job, token, args, options)
            # The program runs, so no trouble with the ledger may fail the call now.
            with suppress(CgdevError):
                lease = confine.record_joined(context, job, token, child.pid)
        return lease, child
    except BaseException:
        # A signal handler has raised, and the caller would never learn of the program.
        if child:
            with child:
                child.kill()
        raise


def _start(
    context: Context, job: str, token: str, args: Any, options: dict[str, Any]
) -> tuple[Lease, subprocess.Popen[Any]]:
    # Popen would drop root before the child could move itself, or lift its limit for RDMA.
    ids = _ids(*(options.pop(name, None) for name in ("user", "group", "extra_groups")))
    preexec_fn, base = options.pop("preexec_fn", None), options.pop("env", None)
    lease, cgroup = confine.prepare_for_child(context, job, token)

    # Popen does not say why a child failed, so the child writes a message here: "!" marks an error.
    with mmap.mmap(-1, 8192) as report:

        def tell_parent(message: str) -> None:
            report.seek(0)
            report.write(message.encode(errors="replace")[:8000] + b"\0")

        def before_exec() -> None:
            try:
                if lease.rdma:
                    processes.unlimit_locked_memory(0, tell_parent)
                enter_as(cgroup, *ids)
            except Exception as error:
                tell_parent(f"!{cause(error)}")
                raise
            if preexec_fn:
                preexec_fn()

        try:
            with forks.held_off():
                child = subprocess.Popen(
                    args,
                    env=environ(lease, base),
                    preexec_fn=before_exec,  # noqa: PLW1509 - it takes no lock.
                    **options,
                )
        except subprocess.SubprocessError:
            if report[:1] != b"!":
                raise
            context.ledger().live(job, token)  # Raises if a release has removed the cgroup.
            failure = _text(report)[1:]
            raise NodeFaultError(f"cannot start a process in job {job}: {failure}") from None
        if complaint := _text(report):
            warn(complaint)
    return lease, child


def _text(report: mmap.mmap) -> str:
    return report[:].partition(b"\0")[0].decode(errors="replace")


def _ids(
    user: str | int | None, group: str | int | None, extra_groups: Iterable[str | int] | None
) -> tuple[int | None, int | None, list[int] | None]:
    """The uid, gid and groups. Unlike with Popen, a user gets their own groups, and not root's."""
    uid = gid = groups = None
    if user is not None:
        if account := accounts.find(str(user)):
            uid, gid, groups = account.uid, account.gid, account.groups
        else:
            uid, gid, groups = _number(user, "user"), NO_GROUP, []
    if group is not None:
        gid = _gid(group)
    if isinstance(extra_groups, str):
        raise BadInputError("give extra_groups as a list")
    return uid, gid, groups if extra_groups is None else [*map(_gid, extra_groups)]


def _gid(group: str | int) -> int:
    with suppress(KeyError, TypeError, ValueError):
        return grp.getgrnam(group).gr_gid  # type: ignore[arg-type]
    return _number(group, "group")


def _number(given: str | int, what: str) -> int:
    # The kernel reads LAST_UID + 1 as -1, which means "no change": the process would stay root.
    if str(given).isdecimal() and int(given) <= accounts.LAST_UID:
        return int(given)
    raise BadInputError(f"unknown {what} {given!r}")
