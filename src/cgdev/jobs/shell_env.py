"""A job's variables for a shell that is not in the job, such as its user's ssh login."""

from __future__ import annotations

import os

from cgdev.cgroups import probe
from cgdev.context import Context
from cgdev.errors import BadInputError, some
from cgdev.jobs.membership import Membership
from cgdev.plan import environment
from cgdev.state.lease import Lease
from cgdev.state.ledger import Ledger


def variables(context: Context, job: str | None) -> dict[str, str | None]:
    """With no job named, that of the caller: the one that it is in, or its user's only one."""
    ledger = context.ledger()
    around = Membership(ledger).jobs(os.getpid()) or []
    lease = ledger.live(_own_job(ledger, around) if job is None else job)
    # Root asks on behalf of a process that it is about to put into the job.
    if lease in around or os.getuid() == 0:
        return lease.env.changes(os.environ)

    # Outside, runtimes count every device that the user can open: all, or all under the guard.
    inventory = context.brief_scan(lease=lease)
    root, held = inventory.machine, {device.id for device in lease.devices}
    visible = {
        device.id
        for device in inventory.devices
        for nodes in [inventory.providers[device.family].main_files(device)]
        if all(probe.answer(root.path(n.path), os.R_OK) != probe.DENIED for n in nodes)
    }
    openable = environment.Visible.of(inventory, visible | held)
    mine = [device for device in openable.devices if device.id in held]
    selection = environment.device_selection(openable, mine, confined=False)
    return {**lease.env.changes(os.environ), **selection}


def _own_job(ledger: Ledger, around: list[Lease]) -> str:
    mine = [lease for lease in ledger.leases.values() if lease.uid == os.getuid()]
    jobs = [lease.job for lease in around[:1] or mine if not lease.ending]
    if not jobs:
        raise BadInputError("you have no job on this node")
    if jobs[1:]:
        raise BadInputError(f"you have the jobs {some(jobs, 8)} on this node; name one")
    return jobs[0]
