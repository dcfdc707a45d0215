"""One exception class for each exit status, and the wording that their messages share."""

from __future__ import annotations

import errno
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class CgdevError(Exception):
    """cgdev could not do it. `status` is what the command exits with."""

    status = 69


class BadInputError(CgdevError):
    """Bad input, or a request that this node can never meet."""

    status = 65


class NodeFaultError(CgdevError):
    """The node is at fault: its hardware, its kernel or its state files."""

    status = 69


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
    warnings.warn(message, category, stacklevel=2)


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
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def some(names: list[str], most: int = 4) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
