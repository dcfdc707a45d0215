"""Small file operations that the config, the state and the cgroups share."""

from __future__ import annotations

import os

from cgdev.errors import BadInputError, cause

BOOT_ID = "/proc/sys/kernel/random/boot_id"


def read_bytes(path: str) -> bytes:
    """Read a whole file. Discovery reads hundreds, and `open` takes twice as long over each."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        chunks = []
        while chunk := os.read(descriptor, 1 << 16):
            chunks.append(chunk)
        return b"".join(chunks)
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(descriptor)


def read_text(path: str) -> str:
    return read_bytes(path).decode("utf-8", "surrogateescape")


def boot_id() -> str:
    return read_text(BOOT_ID).strip()


def write_atomically(path: str, content: bytes, *, mode: int = 0o644, sync: bool = False) -> None:
    """Replace a file, whatever the umask. Writers of one path must exclude each other."""
    draft = f"{path}.new"
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, mode)
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(content)
            file.flush()
            if sync:
                os.fsync(descriptor)
        os.rename(draft, path)
        if sync:
            directory = os.open(os.path.dirname(path), os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)
    except OSError:
        try:
            os.unlink(draft)
        except OSError:
            pass  # The first error is the one to report.
        raise


def write_output(path: str, content: bytes) -> None:
    """Replace a file that the caller named, perhaps in a directory that others can write."""
    import tempfile

    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise BadInputError(f"cannot write {path}: it is not a regular file")
        directory, name = os.path.split(os.path.abspath(path))
        descriptor, draft = tempfile.mkstemp(prefix=f".{name[:200]}.", dir=directory)
        try:
            with open(descriptor, "wb") as file:
                os.fchmod(descriptor, 0o644)
                file.write(content)
            os.rename(draft, path)
        except BaseException:
            os.unlink(draft)
            raise
    except (OSError, ValueError) as error:
        raise BadInputError(f"cannot write {path}: {cause(error)}") from None


def make_directory(path: str) -> None:
    """Make a directory and its parents readable by all, whatever the umask."""
    if os.path.isdir(path):
        return
    make_directory(os.path.dirname(path))
    try:
        os.mkdir(path, 0o755)
    except FileExistsError:
        if not os.path.isdir(path):
            raise
    else:
        os.chmod(path, 0o755)


def why_untrusted(status: os.stat_result, strictly: bool = False) -> str | None:
    """Say how someone other than root could have written a file that root is about to obey.

    Root's own group may write to it, unless `strictly`.
    """
    if os.geteuid() != 0:
        return None
    if status.st_uid != 0:
        return f"it belongs to uid {status.st_uid}; chown it to root"
    if status.st_mode & 0o002 or (status.st_mode & 0o020 and (strictly or status.st_gid != 0)):
        return "others can write to it; chmod go-w it"
    return None
