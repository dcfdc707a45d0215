"""Writes and removes a scheduler's hook files, and never touches a file of the site's own."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from cgdev.context import FLAGS
from cgdev.errors import BadInputError, NeedsRootError, NodeFaultError, failing_as, warn
from cgdev.schedulers.interface import File, Installation
from cgdev.system import programs
from cgdev.system.files import write_atomically

# Every file that cgdev installs holds these words, which is how it is known again.
SIGNATURE = "Installed by cgdev setup"
# It is there while systemd runs the machine.
SYSTEMD, SYSTEMCTL_SECONDS = "/run/systemd/system", 120
DATA = Path(__file__).parents[1] / "data"
# `-m`, garbage collection and the interpreter's teardown would make a hook a sixth slower.
START = "import gc, os; gc.disable(); from cgdev.cli import main; os._exit(main())"


def cgdev_command(options: Mapping[str, str]) -> list[str]:
    """This cgdev with these options, as a command that no variable or directory can steer."""
    flags = [f"{FLAGS[k]}={os.path.abspath(v)}" for k, v in options.items()]
    return [sys.executable, "-I", "-c", START, *flags]


def template(path: str, **values: str) -> str:
    """A shipped file with each @NAME@ filled in. The caller quotes the values for its language."""
    filled = {"SIGNATURE": SIGNATURE, **values}
    text = (DATA / path).read_text(encoding="utf-8")
    return re.sub(r"@([A-Z_]+)@", lambda found: filled[found[1]], text)


def for_systemd(path: str) -> str:
    """As one argument of a unit's command."""
    escaped = re.sub(r'[\\"]', r"\\\g<0>", path)
    return '"' + re.sub(r"[%$]", r"\g<0>\g<0>", escaped) + '"'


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


def switch_units(installation: Installation, directory: str, on: bool) -> None:
    if not (installation.units and os.path.isdir(SYSTEMD)):
        return
    paths = [f"{directory}/{unit}" for unit in installation.units]
    *services, timer = paths
    commands = [["disable", "--now", *installation.units]]
    if on:
        commands = [["link", "--force", *services], ["enable", "--force", "--now", timer]]
    try:
        for words in commands if os.path.exists(timer) else ():
            programs.output(["systemctl", *words], SYSTEMCTL_SECONDS, env=os.environ)
    except NodeFaultError as error:
        warn(f"cannot turn {installation.units[-1]} {'on' if on else 'off'}: {error}")


def _check(directory: str) -> None:
    if os.geteuid() != 0:
        raise NeedsRootError("only root can install or remove hooks")
    if not os.path.isdir(directory):
        raise BadInputError(f"{directory} is not a directory")


def _is_ours(directory: str, file: File) -> bool:
    path = Path(directory, file.name)
    return path.is_file() and not path.is_symlink() and SIGNATURE.encode() in path.read_bytes()
