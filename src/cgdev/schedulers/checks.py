"""What `cgdev check` asks about the schedulers whose daemons run on this node.

A daemon is found by its process, since only the process shows where the daemon's files are.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import psutil

from cgdev.context import Context
from cgdev.diagnose.check import Inspection, audited
from cgdev.diagnose.drift import REPAIR
from cgdev.errors import CgdevError, cause_with_path
from cgdev.model.findings import Finding, warning
from cgdev.schedulers import client, interface
from cgdev.schedulers.installation import SIGNATURE, signature
from cgdev.state import stages
from cgdev.system import processes
from cgdev.system.files import read_bytes, read_text


def inspect(context: Context) -> Inspection:
    schedulers = [
        (interface.load(n).DAEMON, interface.load(n, "checks")) for n in interface.SCHEDULERS
    ]
    findings, lost = [], set()
    for name, pid in _daemons({daemon for daemon, _ in schedulers}):
        for scheduler in (checks for daemon, checks in schedulers if daemon == name):
            try:
                for each in scheduler.inspect(context, pid):
                    if isinstance(each, Finding):
                        findings.append(each)
                        continue
                    lost.add(each.token)
                    message = f"{name} has no job {each.job} any more, but its lease is still there"
                    findings.append(warning("lease-without-job", message, REPAIR, job=each.job))
            except (CgdevError, OSError, ValueError, psutil.Error) as error:
                if os.path.exists(f"/proc/{pid}/exe"):  # A process that is exiting has none.
                    message = f"cannot read the settings of {name}: {cause_with_path(error)}"
                    findings.append(warning("incomplete", message, "check them by hand"))
    if context.config.expect_hooks:
        findings = [replace(f, severity="fault") if f.cause == "scheduler" else f for f in findings]
    findings += [] if context.config.audit else map(audited, _audited_with_no_lease(context))
    tests = [checks.is_in_a_job for _, checks in schedulers if hasattr(checks, "is_in_a_job")]
    return Inspection([*dict.fromkeys(findings)], lost, lambda pid: any(t(pid) for t in tests))


def _audited_with_no_lease(context: Context) -> list[str]:
    """The jobs that audit mode has let run after their grants failed."""
    with suppress(CgdevError, OSError):  # Other checks report damaged state.
        jobs = stages.jobs_in(context.run_directory, stages.AUDIT)
        if jobs and (history := context.history()) and context.recorded():
            leases = context.ledger().leases
            # A job in the history has ended, even if its scheduler never reports the end.
            unleased = (job for job in jobs if job not in leases)
            return [job for job in unleased if all(x["job"] != job for x in history.jobs([job]))]
    return []


def _daemons(names: set[str]) -> Iterator[tuple[str, int]]:
    """Root's processes of these names, but not their forks, which may be about to become jobs."""
    # psutil's `name` reads a long name from the command line, and so waits for a stuck process.
    found = {pid: processes.name_of(pid) for pid in psutil.pids() if processes.owner(pid) == 0}
    for pid, name in found.items():
        with suppress(psutil.Error, *processes.GONE, PermissionError):
            # A user chooses a setuid program's name and directory. sudo even has real uid 0.
            is_daemon = name in names and not os.stat(f"/proc/{pid}/exe").st_mode & stat.S_ISUID
            if name and is_daemon and found.get(psutil.Process(pid).ppid()) != name:
                yield name, pid


def check_unit(pid: int) -> Iterator[Finding]:
    """On v1, systemd moves a service's processes back to where it thinks that they belong."""
    rows = (line.split(":", 2) for line in read_text(f"/proc/{pid}/cgroup").splitlines())
    places = {controller: name for _, names, name in rows for controller in names.split(",")}
    unit = os.path.basename(places.get("name=systemd", ""))
    if "devices" in places and unit.endswith((".service", ".scope")) and not _delegates(unit):
        message = f"{unit} does not delegate, so systemd can take jobs out of their cgroups"
        yield setting(message, "run the daemon from a service that has Delegate=yes")


def _delegates(unit: str) -> bool:
    """The cgroups do not show it: where one unit limits devices, all in its slice get a cgroup."""
    with suppress(CgdevError):  # In a container, the unit is the host's, and none can be asked.
        return client.run("systemctl", "show", "--property=Delegate", unit).strip() != "Delegate=no"
    return True


def installed(path: str) -> bytes | None:
    """The content of a file, if `cgdev setup` wrote it."""
    try:
        content = read_bytes(path)
    except OSError:
        return None
    return content if SIGNATURE.encode() in content else None


def check_release(path: str, content: bytes, folder: str, renew: str) -> Iterator[Finding]:
    """Warn if a hook's `content` was not made from this release's templates in `folder`."""
    if signature(folder).encode() not in content:
        yield warning("hook-outdated", f"another release of cgdev wrote {path}", renew)


def is_ours(context: Context, hook: bytes | None) -> bool:
    """Does the hook use our state directory? If not, it belongs to another installation."""
    if context.state_dir is None:
        return b"--state-dir=" not in (hook or b"")
    return os.fsencode(f"--state-dir={context.state_dir}") in (hook or b"")


def setting(message: str, remedy: str) -> Finding:
    return warning("scheduler", message, remedy)
