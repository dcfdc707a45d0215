"""What is kept of a job once its lease has ended, and what its owner is told."""

from __future__ import annotations

import time
from contextlib import suppress

from cgdev.context import Context
from cgdev.errors import CgdevError
from cgdev.jobs import denials
from cgdev.model import faults
from cgdev.state import history
from cgdev.state.lease import Lease


def start_of(context: Context, lease: Lease) -> str:
    """The job's start by today's wall clock, which may have been set since the grant."""
    return history.stamp(lease.granted + round(time.time() - context.now()))


def record(context: Context, lease: Lease) -> None:
    """Add the job to the history. The caller holds the lock."""
    if (kept := context.history()) is None:
        return
    counts = lease.refusals
    denied = None if counts is None else [d._asdict() for d in denials.named(context, counts)]
    end = history.stamp()
    kept.add_job(
        {
            "job": lease.job,
            "user": lease.user,
            "uid": lease.uid,
            "start": min(start_of(context, lease), end),
            "end": end,
            "mode": lease.mode,
            "devices": [{"name": device.name, "id": device.identity} for device in lease.devices],
            "denials": denied,
            "faults": lease.faults,
            "token": lease.token,
        }
    )


def notice(context: Context, job: str, token: str | None, closed: Lease | None) -> str:
    """The job's faults in one line, or "" for none.

    `closed` is the lease that the caller's release closed. It is None if a process of the job
    survives, or if another command closed the lease first.
    """
    if closed:
        return faults.as_line(closed.faults)
    with suppress(CgdevError):
        lease = context.ledger().leases.get(job)
        if lease and token in (None, lease.token):
            return faults.as_line(lease.faults)
        if kept := context.history():
            for entry in reversed(kept.latest(job)):
                if token in (None, entry["token"]):
                    return faults.as_line(entry["faults"])
    return ""
