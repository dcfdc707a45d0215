"""Writes and removes a scheduler's hook files, and never touches a file of the site's own."""

from __future__ import annotations

import os
import re
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path

from cgdev.context import FLAGS
from cgdev.errors import BadInputError, NeedsRootError, NodeFaultError, failing_as, warn
from cgdev.schedulers.interface import File, Installation
from cgdev.system import programs
from cgdev.system.files import write_atomically

# cgdev recognises the files that it has installed by these words.
SIGNATURE = "Installed by cgdev setup"
# The directory exists only while systemd runs the machine.
SYSTEMD, SYSTEMCTL_SECONDS = "/run/systemd/system", 120
TIMER = "cgdev-health.timer"
DATA = Path(__file__).parents[1] / "data"
# `-m`, garbage collection and the interpreter's teardown would make a hook a sixth slower.
START = "import gc, os; gc.disable(); from cgdev.cli import main; os._exit(main())"


def cgdev_command(options: Mapping[str, str]) -> list[str]:
    """The command line of this cgdev. No variable or working directory can change what it runs."""
    flags = [f"{FLAGS[k]}={os.path.abspath(v)}" for k, v in options.items()]
    return [sys.executable, "-I", "-c", START, *flags]


def signature(folder: str) -> str:
    """A stamp that changes whenever a release changes one of the templates in this folder."""
    files = sorted(path for path in (DATA / folder).iterdir() if path.is_file())
    return f"{SIGNATURE} {zlib.crc32(b''.join(path.read_bytes() for path in files)):08x}"


def template(path: str, **values: str) -> str:
    """A shipped file with each @NAME@ filled in. The caller quotes the values for its language."""
    filled = {"SIGNATURE": signature(os.path.dirname(path)), **values}
    text = (DATA / path).read_text(encoding="utf-8")
    return re.sub(r"@([A-Z_]+)@", lambda found: filled[found[1]], text)


def install(installation: Installation, directory: str) -> list[str]:
    """Write every file, or none if the site has one of the names. Returns their paths."""
    _check(directory)
    with failing_as(f"cannot install in {directory}", with_path=True):
        taken = [
            f"{directory}/{file.name} is the site's own: {file.if_taken}"
            for file in installation.files
            if os.path.lexists(f"{directory}/{file.name}") and not _is_ours(directory, file)
        ]
        if taken:
            raise BadInputError(f"nothing was installed. {'; '.join(taken)}")
        contents = [f.build() if f.build else os.fsencode(f.text) for f in installation.files]
        for file, content in zip(installation.files, contents):
            write_atomically(f"{directory}/{file.name}", content, mode=file.mode, sync=True)
    return [f"{directory}/{file.name}" for file in installation.files]


def remove(installation: Installation, directory: str) -> list[str]:
    _check(directory)
    with failing_as(f"cannot remove from {directory}", with_path=True):
        paths = [f"{directory}/{f.name}" for f in installation.files if _is_ours(directory, f)]
        for path in reversed(paths):
            os.unlink(path)
    return paths


def start_timer() -> None:
    if os.path.isdir(SYSTEMD):
        try:
            programs.output(
                ["systemctl", "enable", "--now", TIMER], SYSTEMCTL_SECONDS, env=os.environ
            )
        except NodeFaultError as error:
            warn(f"cannot turn {TIMER} on, so a node that is drained stays so: {error}")


def _check(directory: str) -> None:
    if os.geteuid() != 0:
        raise NeedsRootError("only root can install or remove hooks")
    if not os.path.isdir(directory):
        raise BadInputError(f"{directory} is not a directory")


def _is_ours(directory: str, file: File) -> bool:
    path = Path(directory, file.name)
    return path.is_file() and not path.is_symlink() and SIGNATURE.encode() in path.read_bytes()
