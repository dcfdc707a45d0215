"""What `cgdev check` asks about the schedulers whose daemons run on this node.

Each scheduler's `review` submodule has `DAEMON`, its daemon's name, and
`findings(site, ledger, pid)`. A daemon is found by its process, since only that tells where its
files are.
"""

from __future__ import annotations

import importlib
import os
import stat
from collections.abc import Iterator

from cgdev import schedulers
from cgdev.context import Context
from cgdev.errors import CgdevError, cause_with_path
from cgdev.model.findings import Finding, warning
from cgdev.schedulers.installation import MARK
from cgdev.state.leases import Ledger
from cgdev.system import processes
from cgdev.system.files import read_bytes, read_text


def findings(context: Context, ledger: Ledger) -> list[Finding]:
    modules = [importlib.import_module(f"cgdev.schedulers.{n}.checks") for n in schedulers.NAMES]
    found = []
    for name, pid in _daemons({module.DAEMON for module in modules}):
        for module in (module for module in modules if name == module.DAEMON):
            try:
                found += module.findings(context, ledger, pid)
            except (CgdevError, OSError, ValueError) as error:
                if processes.find(pid):
                    message = f"cannot read the settings of {name}: {cause_with_path(error)}"
                    found.append(warning("incomplete", message, "check them by hand"))
    return list(dict.fromkeys(found))


def _daemons(names: set[str]) -> Iterator[tuple[str, int]]:
    """Root's processes of these names, less their own children, which may be jobs in the making."""
    roots = (pid for pid in processes.every_pid() if processes.owner(pid) == 0)
    found = {pid: name for pid in roots if (name := processes.name_of(pid))}
    for pid, name in found.items():
        fields = processes.status(pid) if name in names else None
        if fields and found.get(int(fields[1])) != name and _is_roots_own(pid):
            yield name, pid


def _is_roots_own(pid: int) -> bool:
    """A user chooses a setuid program's name, directory and arguments. sudo even has real uid 0."""
    try:
        return not os.stat(f"/proc/{pid}/exe").st_mode & stat.S_ISUID
    except (*processes.GONE, PermissionError):
        return False


def of_unit(pid: int) -> Iterator[Finding]:
    """On v1, systemd moves a service's processes back to where it thinks that they belong."""
    rows = (line.split(":", 2) for line in read_text(f"/proc/{pid}/cgroup").splitlines())
    places = {controller: name for _, names, name in rows for controller in names.split(",")}
    path = places.get("name=systemd", "")
    unit = os.path.basename(path)
    # Older versions give a unit that delegates a cgroup of its own in every hierarchy.
    is_apart = unit in places.get("devices", unit).split("/")
    if unit.endswith((".service", ".scope")) and not (is_apart or _is_marked_as_delegated(path)):
        message = f"{unit} does not delegate, so systemd can take jobs out of their cgroups"
        yield setting(message, "run the daemon from a service that has Delegate=yes")


def _is_marked_as_delegated(path: str) -> bool:
    """systemd 252 gives such a unit no devices cgroup, but marks the one that it tracks it by."""
    for hierarchy in ("systemd", "unified"):
        try:
            return os.getxattr(f"/sys/fs/cgroup/{hierarchy}{path}", "trusted.delegate") == b"1"
        except OSError:
            continue
    return False


def installed(path: str) -> bytes | None:
    """The content of a file, if `cgdev setup` wrote it."""
    try:
        content = read_bytes(path)
    except OSError:
        return None
    return content if MARK.encode() in content else None


def is_ours(context: Context, hook: bytes | None) -> bool:
    """A daemon whose hooks keep their state elsewhere is another installation's to check."""
    if context.state_dir is None:
        return b"--state-dir=" not in (hook or b"")
    return os.fsencode(f"--state-dir={context.state_dir}") in (hook or b"")


def setting(message: str, remedy: str) -> Finding:
    return warning("scheduler", message, remedy)
