"""The subject of `cgdev explain`: a process, the job that it is in, or both."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

from cgdev.cgroups import mounts, probe
from cgdev.errors import BadInputError, NeedsRootError, NodeFaultError
from cgdev.jobs import membership, release
from cgdev.state.lease import Lease
from cgdev.state.ledger import Ledger
from cgdev.system import accounts, processes
from cgdev.system.accounts import Account


class Target(NamedTuple):
    # None for a job that has no process.
    pid: int | None
    account: Account
    lease: Lease | None
    # False for a process that belongs to the lease, but is in none of its cgroups.
    is_inside: bool
    # The process's cgroup in each hierarchy that can deny a device.
    cgroups: list[tuple[mounts.Hierarchy, str]]
    variables: dict[str, str] | None
    # True if the job's owner asks from outside the job, and so cannot probe under its filter.
    is_remote: bool = False

    @property
    def is_confined(self) -> bool:
        return self.is_inside and self.lease is not None and self.lease.enforced

    def answers(self, modes: dict[str, int]) -> dict[str, str]:
        """What the kernel says to this process about each path, for that access(2) mode."""

        def question() -> dict[str, str]:
            return {path: probe.answer(path, mode) for path, mode in modes.items()}

        if self.is_remote:
            # A denial here comes from the caller's own cgroup, and says nothing about the job.
            return {p: probe.OPENS if a == probe.DENIED else a for p, a in question().items()}
        if self.pid == os.getpid():
            return question()
        others = [path for each, path in self.cgroups if path != each.cgroup_of(os.getpid())]
        return probe.inside(others, self.account, question)


def for_process(ledger: Ledger, pid: int) -> Target:
    if pid != os.getpid() and os.geteuid() != 0:
        raise NeedsRootError("only root can explain another process; run cgdev explain in the job")
    process = processes.find(pid) if type(pid) is int and pid > 0 else None
    thread = process and processes.live_thread(pid)
    gone = BadInputError(f"no running process has pid {pid!r}")
    if not thread:
        raise gone
    account, around = membership.account(thread), membership.Membership(ledger).jobs(thread)
    variables = dict(os.environ) if pid == os.getpid() else _environment(thread)
    cgroups = _cgroups(thread)
    # If the process has exited meanwhile, the cgroups that were read may be wrong.
    if account is None or not processes.is_live(thread):
        raise gone
    if around is None:
        raise NodeFaultError(f"the cgroup of pid {pid}, or of a job, is not mounted here")
    belongs = [lease for lease in ledger.leases.values() if process in lease.joined]
    belongs += membership.claimed(ledger, account.uid, variables or {})
    lease = next(iter(around or belongs), None)
    return Target(pid, account, lease, bool(around), cgroups, variables)


def for_job(ledger: Ledger, job: str) -> Target:
    """The job's youngest process, or if there is none, the job's cgroup and user."""
    lease = ledger.live(job)
    pids = release.members(lease.cgroups)
    if os.getpid() in pids:
        return for_process(ledger, os.getpid())
    alive = [process for process in map(processes.find, pids) if process]
    alive.sort(key=lambda process: (bool(processes.owner(process.pid)), process.start))
    if os.geteuid() != 0:
        if lease.uid != os.geteuid():
            raise NeedsRootError(f"only root can explain job {job}, which is another user's")
        own = Account(os.getuid(), os.getgid(), os.getgroups())
        variables = _environment(alive[-1].pid) if alive else None
        return Target(None, own, lease, bool(lease.cgroups), [], variables, is_remote=True)
    for process in reversed(alive):
        with suppress(BadInputError):  # The youngest is also the likeliest to exit.
            return for_process(ledger, process.pid)._replace(lease=lease)
    uid = lease.uid or 0
    return for_cgroup(lease, accounts.find(str(uid)) or Account(uid, uid, []))


def for_cgroup(lease: Lease, account: Account) -> Target:
    """An imaginary process of this account, in the cgroup that cgdev has made for the job."""
    made = [cgroup.path for cgroup in lease.cgroups if cgroup.made and cgroup.exists()][:1]
    cgroups = [(mounts.containing(path), path) for path in made]
    return Target(None, account, lease, bool(made), cgroups, None)


def _cgroups(pid: int) -> list[tuple[mounts.Hierarchy, str]]:
    """A hybrid host applies the filters of both hierarchies."""
    found = {}
    for hierarchy in sorted(mounts.mounted(), key=lambda each: -len(each.root)):
        with suppress(*processes.GONE, NodeFaultError):
            found[hierarchy.version] = hierarchy, hierarchy.cgroup_of(pid)
    return [found[version] for version in sorted(found)]


def _environment(pid: int) -> dict[str, str] | None:
    try:
        return membership.environments([pid]).get(pid)
    except NodeFaultError:
        return None
