"""Runs one command as a job: grant, confine, wait, release.

cgdev stays outside the job, as its keeper. The command stays in cgdev's process group and
session, so a terminal treats the two as one foreground job.
"""

from __future__ import annotations

import errno
import json
import os
import signal
from collections.abc import Iterable, Sequence
from typing import NoReturn

from cgdev import errors
from cgdev.context import Context
from cgdev.errors import BadInputError, CgdevError, failing_as, warn
from cgdev.jobs import draft, grant, release
from cgdev.model.devices import Request
from cgdev.state import lease
from cgdev.system import accounts
from cgdev.system.accounts import Account

# All but those that cannot be caught, or that are about cgdev's own faults, files and child.
OWN_SIGNALS = ("KILL", "STOP", "CHLD", "SEGV", "BUS", "ILL", "FPE", "PIPE", "XFSZ", "TTIN", "TTOU")
PASSED_ON = signal.valid_signals() - {signal.Signals[f"SIG{name}"] for name in OWN_SIGNALS}
SI_KERNEL = 0x80
NOT_STARTED, NOT_EXECUTABLE, NOT_FOUND = 125, 126, 127


def account(user: str) -> Account:
    if found := accounts.find(user):
        return found
    raise BadInputError(f"unknown user {user!r}")


def run(
    context: Context, job: str | None, request: Request, user: str | None, command: Sequence[str]
) -> int:
    """Return the command's exit status, or 128 plus the signal that ended it."""
    if not command or not command[0] or any("\0" in word for word in command):
        raise BadInputError("the command is empty, or holds a NUL character")
    job = f"run-{os.getpid()}-{os.urandom(2).hex()}" if job is None else job
    lease.check_job_id(job)
    context.require_control("run a job")
    owner = None if user is None else account(user)

    # From here a signal waits its turn, so that none can cut the grant or the release short.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*PASSED_ON, signal.SIGCHLD})
    # Where SIGCHLD is ignored, the kernel throws the command's status away.
    ignored = signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
    if ignored:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        return _supervise(context, job, request, owner, command, mask)
    finally:
        if ignored:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _supervise(
    context: Context,
    job: str,
    request: Request,
    owner: Account | None,
    command: Sequence[str],
    mask: Iterable[int],
) -> int:
    with failing_as(f"cannot start a process for job {job}"):
        gate, opener = os.pipe()
        child = os.fork()
    if child == 0:
        os.close(opener)
        _become(command, owner, gate, mask)
    os.close(gate)

    options = draft.GrantOptions(pid=child, keeper=os.getpid(), fresh=True)
    if owner:
        options = options._replace(user=owner.name, uid=owner.uid)
    try:
        lease = grant.grant(context, job, request, options)
    except BaseException:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(opener)
        raise
    try:
        try:
            with open(opener, "wb") as pipe:
                pipe.write(json.dumps(lease.env.changes(os.environ)).encode())
        except BrokenPipeError:
            pass  # The child was killed at the gate, and its status says so.
        return _wait(child)
    finally:
        try:
            release.release(context, job, only=lambda current: current.token == lease.token)
        except CgdevError as error:
            # The command's status matters more, and the next command reaps the lease.
            warn(str(error))


def _become(
    command: Sequence[str], owner: Account | None, gate: int, mask: Iterable[int]
) -> NoReturn:
    """Wait until confined, then turn into the command. If the parent dies first, just exit."""
    status = NOT_STARTED
    try:
        with open(gate, "rb") as pipe:
            changes = json.load(pipe)
        if owner:
            os.setgroups(owner.groups)
            os.setresgid(owner.gid, owner.gid, owner.gid)
            os.setresuid(owner.uid, owner.uid, owner.uid)
            changes.update(HOME=owner.home, USER=owner.name, LOGNAME=owner.name)
        variables = {k: v for k, v in {**os.environ, **changes}.items() if v is not None}
        restore_signals()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        status = NOT_EXECUTABLE
        try:
            os.execvpe(command[0], list(command), variables)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # A script with no "#!" line is for the shell, as it is to execvp(3).
            os.execve("/bin/sh", ["sh", "-c", 'exec "$0" "$@"', *command], variables)
    except OSError as error:
        if status == NOT_EXECUTABLE and error.errno == errno.ENOENT:
            status = NOT_FOUND
        os.write(
            2,
            os.fsencode(
                f"cgdev: cannot run {errors.printable(command[0])}: {errors.cause(error)}\n"
            ),
        )
    finally:
        os._exit(status)


def restore_signals() -> None:
    """Undo what Python did to signals, before an exec: an ignored signal stays ignored."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    for number in PASSED_ON:
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)


def _wait(child: int) -> int:
    while True:
        pid, status = os.waitpid(child, os.WNOHANG)
        if pid:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
        # The time limit is for a caller with other threads, one of which may take the SIGCHLD.
        sent = signal.sigtimedwait({*PASSED_ON, signal.SIGCHLD}, 1.0)
        if sent is None or sent.si_signo == signal.SIGCHLD or sent.si_pid == child:
            continue
        # A terminal signals the whole process group, so the command has that one already.
        # Its hang-up alone goes to the session's leader only.
        leads = os.getsid(0) == os.getpid()
        if sent.si_code != SI_KERNEL or (sent.si_signo == signal.SIGHUP and leads):
            os.kill(child, sent.si_signo)
        if sent.si_signo == signal.SIGTSTP:
            # Stop too, so that the shell gets its terminal back.
            os.kill(os.getpid(), signal.SIGTSTP)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})
