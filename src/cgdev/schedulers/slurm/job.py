"""A Slurm job: which devices Slurm gave it, and what its steps will need to know."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from cgdev.cgroups import mounts
from cgdev.context import Context
from cgdev.errors import BadInputError, CgdevError, warn
from cgdev.hardware.inventory import Inventory
from cgdev.jobs import release
from cgdev.jobs.draft import GrantOptions
from cgdev.model.devices import Device, Request
from cgdev.plan import environment, placement
from cgdev.schedulers.lifecycle import BatchJob
from cgdev.schedulers.slurm import hostlist, question
from cgdev.schedulers.slurm.conf import Conf
from cgdev.schedulers.slurm.controller import Allocation, Controller, ControllerError
from cgdev.schedulers.slurm.gres import GPU, NodeGres
from cgdev.state.lease import Lease
from cgdev.system import syslog

NAME = "slurm"
# How long the controller may take. A step tries again if the prolog got no answer.
PROLOG_SECONDS = 30.0
STEP_SECONDS = 10.0
MOST_IDLE, FIRST_STEP_SECONDS = 16, 600


class SlurmJob(BatchJob):
    scheduler, variable = NAME, "SLURM_JOB_ID"
    exit_seconds = 10.0

    def __init__(
        self, context: Context, number: str, uid: int, node: str, conf: str, program: str | None
    ) -> None:
        """`program` is the plugin's way to the controller. The scripts have none."""
        super().__init__(context, number, None, uid)
        self._node, self._conf_path, self._program = node, conf, program
        self._controller = Controller(program)

    @cached_property
    def _conf(self) -> Conf:
        return Conf(self._conf_path, self._node)

    def choose_id(self, is_new: bool) -> None:
        """Where a host runs several slurmd, one job can have a lease from each, as JOB@NODE."""
        names = f"{self.own_id}@{self._node}", self.own_id
        # A job that has begun keeps its name, whatever slurm.conf says by now.
        for has_begun in () if is_new else (self.lease, self.stage):
            for self.id in names:
                with suppress(CgdevError, OSError):
                    if has_begun():
                        return
        # Whatever needs the file reports its error.
        with suppress(CgdevError):
            self.id = names[0] if self._conf.shares_host else names[1]

    def is_this_run(self, lease: Lease) -> bool:
        # Slurm kills a job's processes before it requeues it.
        return bool(release.members(lease.cgroups))

    def prolog(self, gpus: str) -> None:
        """`gpus` is its SLURM_JOB_GPUS."""
        self.asked = f"gpu:{gpus}" if gpus else ""
        self.start()
        try:
            allocation = {GPU: hostlist.numbers(gpus)}
        except ValueError as error:
            raise BadInputError(f"SLURM_JOB_GPUS: {error}") from None
        inventory = self.context.scan()
        gres = self._gres(inventory)
        if self._program:
            self._conf.require_step_cgroups(mounts.for_jobs(self.context.cgroup_parent).version)

        others = gres.others()
        # Of a job that asks for GPUs of several types, the variable tells only one type's.
        if others or (gpus and gres.has_gpu_types()):
            try:
                # Slurm drains the node for a prolog that it has to cut short.
                seconds = min(
                    PROLOG_SECONDS if others else STEP_SECONDS, self._conf.prolog_limit / 2
                )
                told = self._controller.allocation(self.own_id, self._node, seconds)
                allocation = {**told, GPU: allocation[GPU] + told.get(GPU, [])}
            except ControllerError as error:
                self.end_earlier_run()
                if self._program and others and not self.lease():
                    later = "has no lease yet, and runs only if it gets one"
                    syslog.complain(f"job {self.own_id} {later}: {error}")
                    return
                syslog.complain(f"the lease of job {self.id} may lack some of its devices: {error}")
        self._begin(inventory, gres, allocation)

    def without_lease(self, stage: str | None) -> Lease | None:
        """The job is older than the plugin, or its prolog got no answer, or it had no prolog."""
        inventory = self.context.scan()
        gres = self._gres(inventory)
        if not any(device.exclusive for device in inventory.devices):
            return self._begin(inventory, gres, {})
        allocation = self._controller.allocation(self.own_id, self._node, STEP_SECONDS)
        return self._begin(inventory, gres, allocation)

    def _gres(self, inventory: Inventory) -> NodeGres:
        return NodeGres(self._conf, inventory, self._controller.release)

    def _begin(self, inventory: Inventory, gres: NodeGres, allocation: Allocation) -> Lease | None:
        def assigned(scan: Inventory) -> list[str]:
            return [device.id for device in self._gres(scan).devices(GPU, allocation.get(GPU, []))]

        if (again := self.sure_of(inventory, assigned)) is not inventory:
            inventory, gres = again, self._gres(again)
        devices: list[Device] = []
        shared: set[str] = set()
        for name in (GPU, *gres.others()):
            if name != GPU and name in allocation:
                gres.slots(name)  # This rejects a GRES that is only counted.
            devices += gres.devices(name, allocation.get(name, []))
            indexes = [index for index in allocation.get(name, []) if gres.is_shared(name, index)]
            shared |= {device.id for device in gres.devices(name, indexes)}
        ids = dict.fromkeys(device.id for device in devices)

        self.set_aside(self._long_idle())

        # Slurm runs no epilog for a job that it ended while it thought the node down. To be wrong
        # here does no harm: a lease that has processes stays, and a step with none gets one.
        def is_over(lease: Lease) -> bool:
            is_replaced = any(d.id in ids and d.id not in shared for d in lease.devices)
            return is_replaced or is_forgotten(self._conf, lease)

        self.clear_away(is_over)
        if _has_partitions(devices) or not inventory.unsure.isdisjoint(ids):
            inventory = self.context.scan(thorough=True)
        notes = _notes(inventory, gres, set(ids))
        options = GrantOptions(may_share=lambda device, _: device.id in shared, notes=notes)
        return self.begin(Request(devices=tuple(map(placement.exactly, ids))), inventory, options)

    def _long_idle(self) -> list[Lease]:
        """All but the latest of the jobs that have neither a device nor a step.

        Without extern steps, nothing tells such a job from one whose epilog was lost.
        """
        leases = self.context.ledger().active
        bare = [lease for lease in leases if lease.scheduler == NAME and not lease.devices]
        if len(bare) <= MOST_IDLE:
            return []
        before = self.context.now() - FIRST_STEP_SECONDS
        idle = [x for x in bare if (has_lost_its_cgroups(x) if x.cgroups else x.granted < before)]
        return idle[:-MOST_IDLE]

    def notes(self, lease: Lease) -> Mapping[str, Any]:
        """A lease of format 1 has none, so they come from today's files, if those can be read."""
        if lease.settings is not None:
            return lease.notes
        try:
            inventory = self.context.scan(thorough=_has_partitions(lease.devices), lease=lease)
            notes = _notes(inventory, self._gres(inventory), {d.id for d in lease.devices})
        except CgdevError as error:
            syslog.complain(f"every task of job {self.id} gets the whole job's variables: {error}")
            return {}
        return notes and {**notes, "config": inventory.config.for_lease()}


def _has_partitions(devices: list[Device]) -> bool:
    """Only its UUID picks one out of several, and only the vendor's library knows that."""
    return sum(device.card is not None for device in devices) > 1


def _notes(inventory: Inventory, gres: NodeGres, leased: set[str]) -> dict[str, Any]:
    """What `question.lines` needs. It is empty if all of the job's tasks get the same variables."""
    adapters = {device.id for device in inventory.devices if not device.exclusive}
    held, shared = (environment.Visible.of(inventory, ids).devices for ids in (leased, adapters))
    # Slurm may close some adapters to a task. And among several kinds, UCX_TLS depends on those
    # that the task itself chooses.
    kinds_differ = bool(environment.other_adapters(inventory))
    adapters_vary = kinds_differ or gres.lists_any(shared)
    if not (held or adapters_vary):
        return {}
    indexes: dict[str, int] = {}
    try:
        for index, slot in enumerate(gres.slots(GPU) if held else []):
            with suppress(CgdevError):  # Another job's GPU has failed.
                indexes.update(
                    {device.id: index for device in gres.at(slot) if device.id in leased}
                )
    except CgdevError as error:
        warn(f"GPU binding is followed only as far as the cgroups enforce it: {error}")
    devices = [*map(question.dump_device, held + shared)]
    return {"devices": devices, "indexes": indexes, "adapters_vary": adapters_vary}


def is_forgotten(conf: Conf, lease: Lease) -> bool:
    return conf.has_extern_steps and has_lost_its_cgroups(lease)


def has_lost_its_cgroups(lease: Lease) -> bool:
    return bool(lease.cgroups) and not any(cgroup.exists() for cgroup in lease.cgroups)
