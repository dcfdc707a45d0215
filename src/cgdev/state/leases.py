"""Which job has which device: leases and busy marks, in one file that ends with the boot."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cgdev.errors import BadInputError, NodeFaultError, cause_with_path
from cgdev.model.devices import Device, load_device
from cgdev.model.variables import Environment
from cgdev.state import store
from cgdev.state.marks import Marks
from cgdev.state.marks import load as load_marks
from cgdev.system.files import boot_id
from cgdev.system.processes import Process

NAME, TWIN = "leases.json", "leases-twin.json"
RESTORE = "no device is handed out until cgdev check --repair has restored it from its twin"
START_AFRESH = f"end this node's jobs, and then move {NAME} and {TWIN} away"


class JobCgroup(NamedTuple):
    path: str
    version: int
    # The hierarchy's mount point, device and inode. Seen from where they differ, the cgroup's
    # absence proves nothing.
    mount: list[Any]
    # None for one that cgdev makes, and so may empty and remove. For a scheduler's own, its
    # inode: the scheduler may use the same path again for another job.
    inode: int | None = None

    @property
    def made(self) -> bool:
        return self.inode is None

    def exists(self) -> bool:
        """Raises NodeFaultError where the hierarchy is out of sight: absence proves nothing."""
        point, device, inode = self.mount
        try:
            status = os.stat(point)
        except FileNotFoundError:
            status = None
        if status is None or (status.st_dev, status.st_ino) != (device, inode):
            raise NodeFaultError(f"cannot see the cgroup {self.path}: {point} is not mounted here")
        try:
            return self.inode in (None, os.stat(self.path).st_ino)
        except FileNotFoundError:
            return False


@dataclass
class Lease:
    job: str
    # Tells this run from an earlier one under the same id.
    token: str
    user: str | None
    uid: int | None
    # The request with its devices as ids, to tell a repeated grant from a different one.
    request: dict[str, Any]
    devices: list[Device]
    # The whitelist as of the grant, the same for each of the job's cgroups. None in audit mode.
    rules: list[str] | None
    env: Environment
    rdma: bool
    granted: float
    keeper: Process | None = None
    scheduler: str | None = None
    sysroot: str | None = None
    # The majors that the scheduler manages.
    withheld: list[int] = field(default_factory=list)
    cgroup_parent: str | None = None
    cgroups: list[JobCgroup] = field(default_factory=list)
    # Set by release. The lease then lasts only until its cgroups are empty.
    ending: bool = False
    survivors: list[int] = field(default_factory=list)
    # The policy that the rules follow, which a repair keeps whatever the config says by then.
    policy: str = "accelerators"
    # In audit mode, the whitelist that would have been enforced.
    audited: list[str] | None = None
    # Where the map of refusals may be pinned, and what it held when the job ended.
    pin: str | None = None
    refusals: dict[str, int] | None = None
    # The number that each accelerator has inside the job, by its id.
    indexes: dict[str, int] = field(default_factory=dict)
    # The first process that was moved in and the latest ones, for `check` to look for.
    joined: list[Process] = field(default_factory=list)


class BusyMark(NamedTuple):
    """Processes that hold a device with no lease."""

    holders: list[Process]
    # The device numbers of its nodes, so that the holders can be checked again without a scan.
    numbers: list[int]


class GuardTerms(NamedTuple):
    """With the leases, all that the guard's program is made from."""

    # The whitelist of a user with no lease.
    everyone: list[str]
    # The uids, beyond the system's own, that are refused nothing.
    services: list[int]
    # The first and last of each range of subordinate uids, by their owner's uid.
    subuids: dict[str, list[list[int]]]


class Ledger:
    """The file as it was read. To change it, read it and save it under the lock."""

    def __init__(
        self, directory: str | None, lib_directory: str | None = None, twin: bool = False
    ) -> None:
        """With no directory the ledger is empty, and cannot be saved."""
        self._twin = f"{directory}/{TWIN}"
        self.leases: dict[str, Lease] = {}
        self.busy: dict[str, BusyMark] = {}
        self.guard: GuardTerms | None = None
        # When the last lease on each card ended.
        self.released: dict[str, float] = {}
        self._marks: Marks | None = None
        self._lib_directory = lib_directory
        self._path = f"{directory}/{NAME}"
        if directory is None:
            return
        # Not even a ledger that is gone, or whose boot id is damaged, means "everything is free".
        if twin or not store.load(self._path, self._parse, RESTORE):
            store.load(self._twin, self._parse, START_AFRESH)

    def _parse(self, document: dict[str, Any]) -> bool:
        """False for another boot's. A state directory on disk outlasts a boot, but no job does."""
        if document["boot"] != boot_id():
            return False
        for kept in document["leases"]:
            lease = Lease(**kept)
            lease.devices = [load_device(device) for device in kept["devices"]]
            lease.env = Environment(**kept["env"])
            lease.keeper = Process(**kept["keeper"]) if kept["keeper"] else None
            lease.cgroups = [JobCgroup(**cgroup) for cgroup in kept["cgroups"]]
            lease.joined = [Process(**process) for process in kept["joined"]]
            self.leases[lease.job] = lease
        self.released = dict(document["released"])
        self.guard = document["guard"] and GuardTerms(**document["guard"])
        for identity, mark in document["busy"].items():
            self.busy[identity] = BusyMark([Process(**p) for p in mark["holders"]], mark["numbers"])
        return True

    def save(self) -> None:
        leases = list(self.leases.values())
        others = {"busy": self.busy, "guard": self.guard, "released": self.released}
        # The twin goes first. It may be a step ahead, as the ledger itself is of the kernel.
        store.save(self._path, {"boot": boot_id(), "leases": leases, **others}, backup=self._twin)

    @property
    def marks(self) -> Marks:
        """Read at first use, so that a damaged file stops no release."""
        if self._marks is None:
            self._marks = load_marks(self._lib_directory)
        return self._marks

    def owners(self, devices: Iterable[Device]) -> dict[str, list[Lease]]:
        """The leases on each device, by its id.

        A card can be split or made whole under a lease, so a lease on a card also covers its
        partitions, and a lease on a partition covers the whole card.
        """
        exact: dict[str, list[Lease]] = {}
        parts: dict[str, list[Lease]] = {}
        for lease in self.leases.values():
            for device in lease.devices:
                exact.setdefault(device.id, []).append(lease)
            for card in {device.card for device in lease.devices if device.card}:
                parts.setdefault(card, []).append(lease)
        return {
            d.id: exact.get(d.id, []) + (exact.get(d.card, []) if d.card else parts.get(d.id, []))
            for d in devices
        }

    def annotate(self, devices: list[Device], with_holders: bool = True) -> list[Device]:
        """Give each device its jobs and its state."""
        owners, busy = self.owners(devices), self.busy if with_holders else {}
        clashes = self.clashes(devices)
        marks = self.marks
        annotated = [marks.applied_to(with_state(d, owners[d.id], busy.get(d.id))) for d in devices]
        return [
            d.replace(state="busy", reason=clashes[d.id])
            if d.id in clashes and d.state == "free"
            else d
            for d in annotated
        ]

    def clashes(self, devices: Iterable[Device], ignored: str | None = None) -> dict[str, str]:
        """The devices whose nodes a job can open as another card's, each with the reason.

        A driver hands out its minors afresh when it reloads or loses a card.
        """
        given = {
            (node.major, node.minor): (lease.job, device)
            for lease in self.leases.values()
            if lease.job != ignored
            for device in lease.devices
            for node in device.nodes
        }
        reasons = {}
        for device in devices if given else ():
            for node in device.nodes:
                job, old = given.get((node.major, node.minor), ("", device))
                if old.card_id != device.card_id:
                    reasons[device.id] = f"job {job} was given {node.path} when it was {old.name}"
        return reasons


def recover(directory: str) -> str | None:
    """Under the lock, replace a damaged ledger with its twin. Returns where it has been kept."""
    try:
        Ledger(directory)
        return None
    except store.DamagedError:
        if not os.path.exists(f"{directory}/{TWIN}"):
            raise NodeFaultError(
                f"{directory}/{NAME} is damaged, and has no twin; {START_AFRESH}"
            ) from None
    twin, kept = Ledger(directory, twin=True), f"{directory}/{NAME}.damaged-{os.urandom(4).hex()}"
    try:
        # It is linked and then replaced, so that there is no moment with no ledger.
        os.link(f"{directory}/{NAME}", kept)
    except OSError as error:
        raise NodeFaultError(f"cannot keep the damaged ledger: {cause_with_path(error)}") from None
    twin.save()
    return kept


def with_state(device: Device, leases: list[Lease], mark: BusyMark | None) -> Device:
    if not (leases or mark):
        return device
    device = device.replace(
        jobs=tuple(lease.job for lease in leases),
        users=tuple(lease.user for lease in leases),
        job_indexes=tuple(lease.indexes.get(device.id) for lease in leases),
    )
    if not device.working:
        return device
    for lease in leases:
        was = next((old.uuid for old in lease.devices if old.id == device.id), None)
        if was and device.uuid and was != device.uuid:
            return device.unusable(f"it was {was} when job {lease.job} was given it")
    if not all(lease.ending for lease in leases):
        return device.replace(state="leased")
    reasons = [
        f"job {lease.job} has ended, but {name_pids(lease.survivors)} has not exited"
        for lease in leases
    ]
    if mark:
        reasons.append(f"{name_pids([p.pid for p in mark.holders])} holds it with no lease")
    return device.replace(state="busy", reason="; ".join(reasons))


def name_pids(pids: list[int]) -> str:
    if not pids:
        return "a process"
    others = ", ".join(map(str, pids[1:8])) + (", ..." if len(pids) > 8 else "")
    return f"pid {pids[0]}" + (f" (with {others})" if others else "")


# Torque's server names can be 1,024 characters long.
LONGEST_JOB_ID = 2048


def check_job_id(job: str) -> None:
    if not isinstance(job, str) or not job:
        fault = "is empty or is not text"
    elif len(job) > LONGEST_JOB_ID:
        fault = f"is longer than {LONGEST_JOB_ID} characters"
    elif "/" in job:
        fault = "has a slash"
    elif not job.strip("."):
        fault = "is only dots"
    elif not job.isprintable():
        fault = "has a control character"
    else:
        return
    raise BadInputError(f"the job id {str(job)[:80]!r} {fault}")


def live_lease(ledger: Ledger, job: str, token: str | None = None) -> Lease:
    check_job_id(job)
    lease = ledger.leases.get(job)
    if lease is None or lease.ending or token not in (None, lease.token):
        raise BadInputError(f"job {job} has no lease on this node")
    return lease
