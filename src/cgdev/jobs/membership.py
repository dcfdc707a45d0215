"""Which job a process is in, and what else /proc tells of one. Any of them can exit meanwhile."""

from __future__ import annotations

import os
from collections.abc import Iterable

from cgdev.cgroups import mounts, tree
from cgdev.cgroups.probe import Account
from cgdev.errors import NodeFaultError
from cgdev.state.leases import Lease, Ledger
from cgdev.system import forked, processes
from cgdev.system.files import read_bytes

# What the schedulers call a job in its own environment. Its owner can forge or drop them.
JOB_VARIABLES = ("PBS_JOBID", "SLURM_JOB_ID")
ENVIRONMENT_SECONDS = 1.5


class Whereabouts:
    def __init__(self, ledger: Ledger) -> None:
        self._leases = {c.path: lease for lease in ledger.leases.values() for c in lease.cgroups}
        used = {tuple(c.mount) for lease in ledger.leases.values() for c in lease.cgroups}
        self._hierarchies = [h for h in mounts.mounted() if tuple(h.identity()) in used]
        self._is_blind = len(self._hierarchies) < len(used)

    def jobs(self, pid: int) -> list[Lease] | None:
        """The jobs around a process, innermost first. None if it is exiting or out of sight."""
        found = []
        if self._is_blind or processes.live_thread(pid) is None:
            return None
        try:
            for hierarchy in self._hierarchies:
                path = hierarchy.cgroup_of(pid)
                while len(path) > len(hierarchy.mount_point):
                    found += [self._leases[path]] if path in self._leases else []
                    path = os.path.dirname(path)
        except (*processes.GONE, NodeFaultError):
            return None
        except OSError:
            # Its cgroup is nested too deeply for /proc to name it.
            found = [lease for path, lease in self._leases.items() if pid in tree.members(path)]
        return found


def label(pid: int) -> str:
    name = processes.name_of(pid)
    return f"pid {pid}" if name is None else f"pid {pid} ({name})"


def user_name(uid: int) -> str:
    return processes.user_of(uid) or f"uid {uid}"


def account(pid: int) -> Account | None:
    try:
        # The kernel escapes a newline in the process's name, so no user can forge a line.
        lines = read_bytes(f"/proc/{pid}/status").split(b"\n")
    except processes.GONE:
        return None
    rows = {key: values.split() for key, _, values in (line.partition(b":") for line in lines)}
    return Account(int(rows[b"Uid"][0]), int(rows[b"Gid"][0]), [*map(int, rows[b"Groups"])])


def environments(
    pids: Iterable[int], names: Iterable[str] | None = None
) -> dict[int, dict[str, str]]:
    """The variables that processes started with. The read waits for one stuck in a driver."""
    wanted = None if names is None else set(names)

    def read() -> list[tuple[int, dict[str, str]]]:
        found = []
        for pid in pids:
            try:
                entries = os.fsdecode(read_bytes(f"/proc/{pid}/environ")).split("\0")
            except OSError:
                continue
            pairs = (entry.partition("=") for entry in reversed(entries))
            found.append((pid, {k: v for k, _, v in pairs if wanted is None or k in wanted}))
        return found

    return dict(forked.call("a process's environment", read, ENVIRONMENT_SECONDS))


def by_name(ledger: Ledger) -> dict[tuple[int | None, str], Lease]:
    """The leases by their uid and the id that the scheduler tells the job: 7 for 7@node."""
    return {
        (lease.uid, name): lease
        for lease in ledger.leases.values()
        for name in (lease.job.partition("@")[0], lease.job)
        if lease.scheduler and not lease.ending
    }
