"""Confines a step, before Slurm forks its tasks.

The filter goes on the step's cgroup. On v2 Slurm's own program is on the job's, where a second
one would be refused or would replace it. On v1 the step's list only gets denials. So Slurm's
rules stay in force, and ours go away with the step.
"""

from __future__ import annotations

import os

from cgdev import cgroups
from cgdev.cgroups import mounts
from cgdev.context import Context
from cgdev.errors import CgdevError, NodeFaultError, cause_with_path, warn
from cgdev.jobs import confine
from cgdev.plan import environment, policy
from cgdev.schedulers.slurm import Job, leasing, tasks
from cgdev.schedulers.slurm.gres import GPU
from cgdev.state.leases import Lease
from cgdev.system import processes


def begin(context: Context, job: Job, program: str, kind: str, stepd: int, rdma: bool) -> None:
    path = _cgroup_of(context, stepd)
    try:
        lease = leasing.for_step(context, job, program, kind == "extern")
        lease = confine.confine(context, lease.job, path)
    except CgdevError:
        if kind == "extern":
            _shut(context, path)
        raise
    # It is older than the plugin, or failed and Slurm went on.
    extern = f"{os.path.dirname(path)}/step_extern"
    if os.path.isdir(extern) and all(cgroup.path != extern for cgroup in lease.cgroups):
        confine.confine(context, lease.job, extern)
    if kind == "extern" or lease.rules is None:
        return

    records = _variables(context, job, program, lease, kind == "srun", rdma)
    if rdma or lease.rdma:
        # The tasks inherit the limit, unless Slurm then sets that of the shell that submitted them.
        processes.unlimit_locked_memory(stepd)
        records.append("-SLURM_RLIMIT_MEMLOCK")
    tasks.reply(records)


def _cgroup_of(context: Context, stepd: int) -> str:
    """slurmstepd is in its step's cgroup on v1, and in a child of that on v2."""
    try:
        own = mounts.for_jobs(context.cgroup_parent).cgroup_of(stepd)
    except processes.GONE:
        raise NodeFaultError(f"slurmstepd, pid {stepd}, has exited") from None
    for path in (own, os.path.dirname(own)):
        if os.path.basename(path).startswith("step_"):
            return path
    raise NodeFaultError(
        f"slurmstepd is in {own}, which is no step's cgroup; the plugin needs "
        "ProctrackType=proctrack/cgroup, and on cgroup v1 ConstrainDevices=yes"
    )


def _shut(context: Context, path: str) -> None:
    """Slurm 22.05 lets a failed extern step adopt ssh sessions. Give those no accelerator."""
    try:
        if not context.config.audit:
            inventory = context.scan(remember=False)
            nothing = policy.whitelist(inventory, [], context.config)
            version = mounts.containing(path).version
            cgroups.narrow(path, version, nothing, inventory.exclusive_nodes())
    except (CgdevError, OSError) as error:
        warn(f"adopted processes will not be confined: {cause_with_path(error)}")


def _variables(
    context: Context, job: Job, program: str, lease: Lease, narrowed: bool, rdma: bool
) -> list[str]:
    """The step's variables, or the question that each task must put if they may differ."""
    narrowed = narrowed and bool(lease.devices)
    rdma = rdma or lease.rdma
    if not (narrowed or rdma):
        return tasks.records(lease.env)

    # Only its UUID picks one partition out of several, and only the vendor's library knows that.
    partitions = sum(device.card is not None for device in lease.devices)
    setting = leasing.Setting(context, job, program, thorough=narrowed and partitions > 1)
    inventory = setting.inventory
    leased = {device.id for device in lease.devices}
    adapters = {device.id for device in inventory.devices if rdma and not device.exclusive}
    held, shared = (environment.Sight.of(inventory, ids).devices for ids in (leased, adapters))
    if not (narrowed or setting.gres.lists_any(shared)):
        variables = environment.for_job(inventory, held, context.config, rdma)
        # With adapters of several kinds, UCX_TLS depends on those that the task itself chooses.
        if not variables.other_adapters:
            return tasks.records(variables)

    indexes: dict[str, int] = {}
    try:
        for index, slot in enumerate(setting.gres.slots(GPU) if narrowed else []):
            indexes.update({device.id: index for device in setting.gres.at(slot)})
    except CgdevError as error:
        # Another job's GPU may have failed since the prolog, which is no reason to end this one.
        warn(f"GPU binding is followed only as far as the cgroups enforce it: {error}")
        indexes = {}
    assert inventory.root is not None
    return tasks.question(held + shared, indexes, context.config, rdma, inventory.root.prefix)
