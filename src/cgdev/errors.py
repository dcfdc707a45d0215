"""One exception class for each exit status, and the wording that their messages share."""

from __future__ import annotations

import _thread
import errno
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# Control codes, line breaks, changes of direction, and bytes that are not UTF-8.
CONTROLS = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"

_thread_state = _thread._local()


class CgdevError(Exception):
    """The base of cgdev's errors. `status` is the command's exit status."""

    status = 69


class BadInputError(CgdevError):
    """Bad input, or a request that this node can never meet."""

    status = 65


class NodeFaultError(CgdevError):
    """The node is at fault: its hardware, its kernel or its state files."""

    status = 69


class DeviceFaultError(NodeFaultError):
    """A device that was asked for is at fault, so the job may well run on another node."""


class BusyError(CgdevError):
    """The devices are in use. The same request may succeed later."""

    status = 75


class NeedsRootError(CgdevError):
    """Only root can do this."""

    status = 77


class ConfigError(CgdevError):
    """The configuration file is wrong."""

    status = 78


class CgdevWarning(UserWarning):
    """The step was done, but an administrator should know something about it."""


def warn(message: str, category: type[CgdevWarning] = CgdevWarning) -> None:
    """Warn without raising, even under `-W error`, because the step may be done already."""
    if (held := getattr(_thread_state, "warnings", None)) is not None:
        held.append((message, category))
        return
    try:
        warnings.warn(message, category, stacklevel=2)
    except CgdevWarning as warning:
        warnings.showwarning(warning, category, __file__, 0)


@contextmanager
def warnings_held() -> Iterator[None]:
    """Hold back this thread's warnings until the block ends, because writing one can block."""
    outer = getattr(_thread_state, "warnings", None)
    held: list[tuple[str, type[CgdevWarning]]] = []
    try:
        _thread_state.warnings = held
        yield
    finally:
        _thread_state.warnings = outer
        for message, category in held:
            warn(message, category)


def cause(error: BaseException) -> str:
    """Say why something failed, with the errno's name where there is one."""
    if isinstance(error, OSError) and error.errno:
        return f"{error.strerror} ({errno.errorcode.get(error.errno, error.errno)})"
    if isinstance(error, CgdevError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def cause_with_path(error: BaseException) -> str:
    """As `cause`, for a caller that does not know which file was being read."""
    path = getattr(error, "filename", None)
    return f"{path}: {cause(error)}" if path else cause(error)


@contextmanager
def failing_as(
    what: str, kind: type[CgdevError] = NodeFaultError, with_path: bool = False
) -> Iterator[None]:
    """Turn an OSError into `kind`, with the message "WHAT: CAUSE"."""
    try:
        yield
    except OSError as error:
        raise kind(f"{what}: {(cause_with_path if with_path else cause)(error)}") from None


def printable(text: str) -> str:
    """Escape whatever a terminal or a log would act on."""
    return text if text.isprintable() else re.sub(CONTROLS, lambda c: ascii(c[0])[1:-1], text)


def is_one_line(text: str) -> bool:
    """Unlike `str.isprintable`, this accepts every script's spaces and joiners."""
    return printable(text) == text


def some(names: Sequence[str], most: int = 4) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
