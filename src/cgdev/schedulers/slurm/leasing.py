"""A Slurm job's lease, from its prolog to its epilog."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from cgdev.cgroups import mounts
from cgdev.context import Context
from cgdev.errors import BadInputError, BusyError, ConfigError, warn
from cgdev.hardware.inventory import Inventory
from cgdev.jobs import events, grant, release
from cgdev.model.devices import Device, Request
from cgdev.plan import placement
from cgdev.schedulers.slurm import Job, conf, controller, gres, hostlist
from cgdev.schedulers.slurm.conf import Conf
from cgdev.schedulers.slurm.controller import Allocation, Controller, NoAnswerError
from cgdev.schedulers.slurm.gres import GPU, NodeGres
from cgdev.state.leases import Lease, Ledger
from cgdev.system import syslog

T = TypeVar("T")

SCHEDULER = "slurm"
# How long the controller may take. A step tries again if the prolog got no answer.
PROLOG_SECONDS = 30.0
STEP_SECONDS = 10.0
# How long the last processes of a job that has ended may take to go.
EXIT_SECONDS = 10.0


class Setting:
    """What a grant goes by: Slurm's files, this node's devices and the way to the controller."""

    def __init__(
        self, context: Context, job: Job, program: str | None, thorough: bool = False
    ) -> None:
        self.conf: Conf = conf.Conf(job.conf, job.node)
        self.controller: Controller = controller.Controller(program)
        self.inventory: Inventory = context.scan(thorough=thorough)
        self.gres: NodeGres = gres.NodeGres(self.conf, self.inventory, self.controller.release)


def find(ledger: Ledger, job: Job) -> Lease | None:
    leases = (ledger.leases.get(name) for name in (f"{job.id}@{job.node}", job.id))
    return next((lease for lease in leases if lease and lease.scheduler == SCHEDULER), None)


def begin(context: Context, job: Job, gpus: str, program: str | None = None) -> None:
    """The prolog. `gpus` is its SLURM_JOB_GPUS, and `program` is given only by the plugin."""
    try:
        allocation = {GPU: hostlist.numbers(gpus)}
    except ValueError as error:
        raise BadInputError(f"SLURM_JOB_GPUS: {error}") from None
    context.insist_on_control("lease devices")
    setting = Setting(context, job, program)
    if program:
        insist_on_step_cgroups(setting.conf, mounts.for_jobs(context.cgroup_parent).version)
    earlier = find(context.ledger(), job)
    if earlier:
        # The job was requeued, and the epilog of its last run never came.
        release.sweep(context, lambda lease: lease.job == earlier.job)

    others = setting.gres.others()
    # Of a job that asks for GPUs of several types, the variable tells only one type's.
    if others or (gpus and setting.gres.has_gpu_types()):
        try:
            # Slurm drains the node for a prolog that it has to cut short.
            seconds = min(PROLOG_SECONDS if others else STEP_SECONDS, setting.conf.prolog_limit / 2)
            told = setting.controller.allocation(job.id, job.node, seconds)
            allocation = {**told, GPU: allocation[GPU] + told.get(GPU, [])}
        except NoAnswerError as error:
            if program and others and not find(context.ledger(), job):
                _complain(f"job {job.id} has no lease yet, and runs only if it gets one: {error}")
                return
            _complain(f"the lease of job {job.id} may lack some of its devices: {error}")
    _grant(context, job, setting, allocation)


def for_step(context: Context, job: Job, program: str, extern: bool) -> Lease:
    """There is none yet if the job is older than the plugin, or its prolog got no answer."""
    lease = find(context.ledger(), job)
    if lease and extern and has_lost_its_cgroups(lease):
        # It is of an earlier run. Under PrologFlags=RunInJob a plugin has no prolog or epilog.
        release.sweep(context, lambda now: now == lease)
        lease = find(context.ledger(), job)
    if lease:
        return lease
    setting = Setting(context, job, program)
    allocation = setting.controller.allocation(job.id, job.node, STEP_SECONDS)
    return _grant(context, job, setting, allocation)


def end(context: Context, job: Job) -> None:
    """The epilog. It also comes on a node where the job's prolog never ran."""
    context.insist_on_control("release a job")
    lease = find(context.ledger(), job)
    if lease is None:
        return
    try:
        # By its token, so as to spare a later run of a job that was requeued.
        _patiently(
            lambda: release.release(context, lease.job, lambda now: now.token == lease.token)
        )
    except BusyError as error:
        _complain(str(error))  # The node can still run jobs that do not need these devices.


def _grant(context: Context, job: Job, setting: Setting, allocation: Allocation) -> Lease:
    devices: list[Device] = []
    for name in (GPU, *setting.gres.others()):
        if name != GPU and name in allocation:
            setting.gres.slots(name)  # This refuses a GRES that is only counted.
        devices += setting.gres.devices(name, allocation.get(name, []))
    ids = tuple(dict.fromkeys(device.id for device in devices))
    _reap_forgotten(context, job, setting, set(ids))

    # Where a host runs several slurmd, one job can have a lease from each.
    name = f"{job.id}@{job.node}" if setting.conf.shares_host else job.id
    terms = grant.Terms(job.user, job.uid, scheduler=SCHEDULER)
    request = Request(devices=tuple(map(placement.exactly, ids)))
    lease = _patiently(lambda: grant.grant(context, name, request, terms, setting.inventory))
    events.granted(lease)
    return lease


def _reap_forgotten(context: Context, job: Job, setting: Setting, given: set[str]) -> None:
    """Slurm runs no epilog for a job that it ended while it thought the node down.

    To be wrong here does no harm: a lease that has processes stays, and a step with none gets one.
    """
    # With any of these a job has its extern step's cgroup from start to end.
    contained = any(setting.conf.has("prologflags", f) for f in ("contain", "runinjob", "x11"))
    exclusive = not setting.gres.slices_gpus()
    ledger = context.ledger()
    own = find(ledger, job)

    def is_over(lease: Lease) -> bool:
        if lease.scheduler != SCHEDULER or (own and lease.job == own.job):
            return False
        if exclusive and any(device.id in given for device in lease.devices):
            return True
        return contained and has_lost_its_cgroups(lease)

    if any(map(is_over, ledger.leases.values())):
        release.sweep(context, is_over)


def has_lost_its_cgroups(lease: Lease) -> bool:
    return bool(lease.cgroups) and not any(cgroup.exists() for cgroup in lease.cgroups)


def insist_on_step_cgroups(conf: Conf, version: int) -> None:
    """Better one drained node with a reason than every job failing on it."""
    if not conf.has("proctracktype", "cgroup", default="cgroup"):
        raise ConfigError("the plugin needs ProctrackType=proctrack/cgroup in slurm.conf")
    if version == 1 and not constrains_devices(conf):
        raise ConfigError(
            "on cgroup v1 the plugin needs TaskPlugin=task/cgroup in slurm.conf "
            "and ConstrainDevices=yes in cgroup.conf"
        )


def constrains_devices(conf: Conf) -> bool:
    settings = {k: v.lower() for line in conf.beside("cgroup.conf") for k, v in line.values.items()}
    is_set = settings.get("constraindevices") in ("yes", "true", "up", "1")
    return is_set and conf.has("taskplugin", "cgroup")


def _patiently(action: Callable[[], T]) -> T:
    deadline = time.monotonic() + EXIT_SECONDS
    pause = 0.02
    while True:
        try:
            return action()
        except BusyError:
            if time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 1.0)


def _complain(message: str) -> None:
    """Slurm throws away what a Prolog script prints."""
    syslog.log(syslog.WARNING, message)
    warn(message)
