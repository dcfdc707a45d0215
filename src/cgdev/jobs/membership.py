"""Reads a process's job, account and environment from /proc. It may exit at any moment."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

import psutil

from cgdev.cgroups import mounts, tree
from cgdev.errors import NodeFaultError
from cgdev.state.lease import Lease
from cgdev.state.ledger import Ledger
from cgdev.system import forked, processes
from cgdev.system.accounts import Account

ENVIRONMENT_SECONDS = 1.5


class Membership:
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


def account(pid: int) -> Account | None:
    ids = processes.ids(pid)
    return Account(ids["Uid"][0], ids["Gid"][0], ids["Groups"]) if ids else None


def environments(
    pids: Iterable[int], names: Iterable[str] | None = None
) -> dict[int, dict[str, str]]:
    """The variables that each process started with. A process stuck in a driver blocks the read."""
    wanted = None if names is None else set(names)

    def read() -> list[tuple[int, dict[str, str]]]:
        found = []
        for pid in pids:
            with suppress(psutil.Error, OSError):
                pairs = psutil.Process(pid).environ().items()
                found.append((pid, {k: v for k, v in pairs if wanted is None or k in wanted}))
        return found

    return dict(forked.call("a process's environment", read, ENVIRONMENT_SECONDS))


def claimed(ledger: Ledger, uid: int, variables: Mapping[str, str]) -> list[Lease]:
    """The user's jobs that a process's variables name. The user can forge the variables."""
    return [
        lease
        for lease in ledger.leases.values()
        if lease.uid == uid and not lease.ending and lease.job_variables.items() & variables.items()
    ]
