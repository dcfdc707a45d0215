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
    """With no `job`, take the job that the caller is in, or else the only job of its user."""
    ledger = context.ledger()
    enclosing = Membership(ledger).jobs(os.getpid()) or []
    lease = ledger.live(_own_job(ledger, enclosing) if job is None else job)
    # Root asks on behalf of a process that it is about to put into the job.
    if lease in enclosing or os.getuid() == 0:
        return lease.env.changes(os.environ)

    # Outside the job, runtimes number all the devices that the user can open, not only the job's.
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


def _own_job(ledger: Ledger, enclosing: list[Lease]) -> str:
    mine = [lease for lease in ledger.leases.values() if lease.uid == os.getuid()]
    jobs = [lease.job for lease in enclosing[:1] or mine if not lease.ending]
    if not jobs:
        raise BadInputError("you have no job on this node")
    if jobs[1:]:
        raise BadInputError(f"you have the jobs {some(jobs, 8)} on this node; name one")
    return jobs[0]
