"""The prologue and the epilogue, on a job's first node and on its sisters.

`qsub -T` makes Torque run one script in place of another, so a script's name says nothing. The
role comes from the number of arguments and from PBS_NODENUM, which no user can set.
"""

from __future__ import annotations

import os

from cgdev.cgroups import mounts
from cgdev.context import Context
from cgdev.errors import BadInputError, ConfigError, NodeFaultError, warn
from cgdev.hardware.inventory import Inventory
from cgdev.jobs import events, release
from cgdev.jobs.draft import GrantOptions
from cgdev.model.devices import Device, Request
from cgdev.schedulers.lifecycle import BatchJob, UnsafeError
from cgdev.schedulers.torque import NAME, assignment, mom, rejections
from cgdev.state.lease import Lease
from cgdev.system import processes, syslog

PROLOGUE_ARGUMENTS, EPILOGUE_ARGUMENTS = 7, 10


class RootStarterError(ConfigError, UnsafeError):
    """The job would run as root."""


def run(context: Context, mom_priv: str, parent: int, arguments: list[str]) -> None:
    name, user = [*arguments, "", ""][:2]
    job = Script(context, name, user, mom_priv, parent)
    if len(arguments) < EPILOGUE_ARGUMENTS:
        with job.failing_closed():
            job.prologue(_node_number(arguments))
        return
    try:
        job.epilogue(_node_number(arguments), session=arguments[4])
    except Exception as error:
        # A sister's failed epilogue takes the node down. A lease holds only its own devices.
        failure = syslog.explained(error)
        syslog.log(syslog.ERROR, f"cannot release job={name} user={user}: {failure}")


def _node_number(arguments: list[str]) -> int:
    number = os.environ.get("PBS_NODENUM", "")
    if len(arguments) < PROLOGUE_ARGUMENTS or not number.isdecimal():
        raise NodeFaultError("this is not how pbs_mom calls a prologue or an epilogue")
    return int(number)


class Script(BatchJob):
    scheduler, variable = NAME, "PBS_JOBID"

    def __init__(self, context: Context, job: str, user: str, mom_priv: str, parent: int) -> None:
        """`parent` is the script's. On a sister that is pbs_mom itself."""
        super().__init__(context, job, user)
        self._mom_priv, self._parent = mom_priv, parent

    def is_this_run(self, lease: Lease) -> bool:
        return lease.keeper is not None and lease.keeper == processes.find(self._parent)

    def prologue(self, node_number: int) -> None:
        try:
            self.start()
        finally:
            # Audit mode excuses a failed start, and must not thereby skip this.
            settings = mom.settings(self._mom_priv)
            if settings.has_our_starter and settings.starter_is_root:
                raise RootStarterError(
                    f"the job would run as root; remove $job_starter_run_privileged from "
                    f"{self._mom_priv}/config, and restart pbs_mom"
                )
        inventory, config = self.context.scan(), self.context.config
        if node_number:
            numbers = assignment.on_sister(self.id, node_number, inventory, config)
        else:
            numbers = assignment.on_first_node(self._mom_priv, self.id)
        gres = os.environ.get("PBS_RESOURCE_GRES", "")
        self.asked = ",".join(filter(None, [*(f"gpu/{number}" for number in numbers), gres[:80]]))

        inventory = self.sure_of(inventory, lambda now: assignment.gpu_ids(numbers, now, config))
        own = None
        try:
            own = assignment.own_request(gres, config)
            request = own._replace(devices=assignment.gpu_ids(numbers, inventory, config))
            lease = self._begin(request, inventory, node_number > 0)
        except BadInputError as error:
            if own == Request():
                # Torque chose all that cgdev was asked for, so the job must not end for it.
                raise NodeFaultError(str(error)) from None
            if config.audit or not (node_number or settings.has_our_starter):
                raise
            if node_number and rejections.is_first(self.context, self.id, str(error)):
                raise
            self._begin(Request(), inventory, node_number > 0, rejection=str(error))
            events.rejected(self.id, self.user, self.asked, str(error))
            warn(f"job {self.id} gets no device: {error}")
            return
        if lease and not settings.has_starter and all(cgroup.made for cgroup in lease.cgroups):
            lacking = f"{self._mom_priv}/config has no $job_starter"
            syslog.log(syslog.WARNING, f"TM tasks of job={self.id} are not confined: {lacking}")

    def _begin(
        self, request: Request, inventory: Inventory, is_sister: bool, rejection: str = ""
    ) -> Lease | None:
        context, notes = self.context, {rejections.NOTE: rejection} if rejection else {}
        # Torque assigns a GPU twice to jobs that asked to share it, or once it has dropped one.
        options = GrantOptions(may_share=self._may_share, notes=notes)
        if self.is_exempt(request, inventory, options):
            return self.begin(request, inventory)
        if is_sister:
            theirs = mom.cgroup_on_sister(context.cgroup_parent, self.id)
        else:
            mom.require_starter(self._mom_priv, self._parent)
            here = mounts.for_jobs(context.cgroup_parent).cgroup_of(self._parent)
            theirs = mom.cgroup_around(here, self.id)
            # A move out of Torque's cgroup would shed Torque's rules, and leave its tasks behind.
            options = options._replace(keeper=self._parent, pid=None if theirs else self._parent)

        now = context.now()
        self.clear_away(lambda lease: mom.is_forgotten(self._mom_priv, lease, now), kill=True)
        if context.config.torque_gpu_numbering == "vendor_index":
            leases = context.ledger().leases.values()
            others = [x for x in leases if x.scheduler == NAME and x.job != self.id]
            running = [lease for lease in others if not release.is_finished(lease)]
            assignment.require_same_indexes(request.devices, inventory, running)
        return self.begin(request, inventory, options, theirs)

    def _may_share(self, device: Device, other: Lease) -> bool:
        now = self.context.now()
        return device.kind == "gpu" and not mom.has_dropped(self._mom_priv, other, now)

    def epilogue(self, node_number: int, session: str) -> None:
        def is_ending(lease: Lease) -> bool:
            if lease.keeper is None:
                # pbs_mom runs a sister's scripts itself, one at a time, so none of them is late.
                return node_number > 0
            return session == str(lease.keeper.pid) or processes.is_gone(lease.keeper)

        self.end(is_ending)
