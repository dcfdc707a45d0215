"""The one way to run another program: within limits of time and output, and never with a shell."""

from __future__ import annotations

import os
import select
import signal
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from cgdev._linux import ffi, lib
from cgdev.errors import ConfigError, NodeFaultError, cause, failing_as
from cgdev.system import forked, forks, signals
from cgdev.system.files import why_untrusted

if TYPE_CHECKING:
    from subprocess import Popen

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MOST_OUTPUT, MOST_ERRORS = 4 << 20, 64 << 10


class TimeLimitError(NodeFaultError):
    """The program was killed for taking too long."""


class Result(NamedTuple):
    # Negative for a signal.
    status: int
    output: str
    errors: str

    @property
    def last_words(self) -> str:
        return (self.errors.strip() or self.output.strip()).rpartition("\n")[2][:300]


def find(name: str, path: str) -> str | None:
    """As `which`, but root's working directory is never searched."""
    places = (f"{directory}/{name}" for directory in path.split(":") if os.path.isabs(directory))
    return next((p for p in places if os.path.isfile(p) and os.access(p, os.X_OK)), None)


def trusted(path: str, for_root: bool = False) -> str:
    """The real path of a program that the config names, if only root can have put it there."""
    real = os.path.realpath(path)
    try:
        status = os.stat(real)
        objection = why_untrusted(status, strictly=True, for_root=for_root)
        if not (stat.S_ISREG(status.st_mode) and status.st_mode & 0o111):
            objection = "it is not an executable file"
        # Whoever can write to a directory on the way can put another program in its place.
        for entry, parent in (*_with_parents(path), *_with_parents(real)):
            above = os.stat(parent)
            is_kept = above.st_mode & stat.S_ISVTX and above.st_uid == os.lstat(entry).st_uid == 0
            if not (objection or is_kept) and (reason := why_untrusted(above, for_root=for_root)):
                objection = f"as for {parent}, {reason}"
    except OSError as error:
        objection = cause(error)
    if objection:
        raise ConfigError(f"refusing to run {path}: {objection}")
    return real


def _with_parents(path: str) -> Iterator[tuple[str, str]]:
    while (parent := os.path.dirname(path)) != path:
        yield path, parent
        path = parent


def output(command: Sequence[str], seconds: float, given: bytes = b"", **options: Any) -> str:
    """As `run`, for a program that must succeed."""
    done = run(command, seconds, given, **options)
    if done.status:
        how = "was killed by signal" if done.status < 0 else "exited with status"
        said = f": {done.last_words}" if done.last_words else ""
        raise NodeFaultError(f"{os.path.basename(command[0])} {how} {abs(done.status)}{said}")
    return done.output


def run(
    command: Sequence[str],
    seconds: float,
    given: bytes = b"",
    env: Mapping[str, str] | None = None,
    most_output: int = MOST_OUTPUT,
    most_errors: int = MOST_ERRORS,
    executable: str | None = None,
) -> Result:
    """The program inherits no variables. Only the last `most_errors` bytes of stderr are kept."""
    import subprocess

    name = os.path.basename(command[0])
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        # The kernel would discard the program's status. Run it from a child, which resets SIGCHLD.
        rest = most_output, most_errors, executable
        again = forked.call(name, lambda: run(command, seconds, given, env, *rest), None)
        return Result(*again)
    # No pipe: a child that another thread forks would hold its end, and the input never end.
    with failing_as(f"cannot run {command[0]}"), _in_memory(given) as stdin, forks.held_off():
        child = subprocess.Popen(
            command,
            bufsize=0,
            executable=executable,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={"PATH": PATH, "LANG": "C"} if env is None else env,
            preexec_fn=_before_exec,  # noqa: PLW1509 - it takes no lock.
        )
    assert child.stdout and child.stderr
    with child.stdout, child.stderr:
        try:
            said = {child.stdout: bytearray(), child.stderr: bytearray()}
            deadline = time.monotonic() + seconds
            for _ in _read_output(child, said):
                signals.checkpoint()
                del said[child.stderr][:-most_errors]
                if len(said[child.stdout]) > most_output:
                    raise NodeFaultError(f"{name} wrote more than {most_output >> 20} MiB")
                if time.monotonic() > deadline:
                    raise TimeLimitError(f"{name} did not finish in {seconds:g} s")
        except BaseException:
            os.killpg(child.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.05)  # A program that is stuck inside a driver may never die.
            raise
    return Result(child.wait(), *(os.fsdecode(bytes(text)) for text in said.values()))


@contextmanager
def _in_memory(content: bytes) -> Iterator[IO[bytes]]:
    # A Python that was built for an old glibc, as conda's is, has no os.memfd_create.
    if (descriptor := lib.memfd_create(b"input", lib.MFD_CLOEXEC)) < 0:
        raise OSError(ffi.errno, os.strerror(ffi.errno))
    with open(descriptor, "w+b") as file:
        file.write(content)
        file.seek(0)
        yield file


def _before_exec() -> None:
    # A new process group lets cgdev kill the program with its children. The session stays the
    # same, because the session shows whether a killed reset still has a program running.
    os.setpgid(0, 0)
    # Schedulers' daemons, and `cgdev run`, block or ignore signals, and a child inherits that.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)


def _read_output(child: Popen[bytes], said: dict[IO[bytes], bytearray]) -> Iterator[None]:
    """`communicate` would wait for the pipes to close, but a daemon may have inherited them."""
    waiter, texts = select.poll(), {pipe.fileno(): text for pipe, text in said.items()}
    for end in texts:
        waiter.register(end, select.POLLIN)
    has_exited, pause = False, 0.25
    while (events := waiter.poll(0 if has_exited else pause)) or not has_exited:
        pause = 0.25 if events else min(2 * pause, 50)
        for end, _ in events:
            if chunk := os.read(end, 1 << 16):
                texts[end] += chunk
            else:
                waiter.unregister(end)
        yield
        # The child stays a zombie until the end, so that its process group's id is not reused.
        has_exited = bool(os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
