"""The jobs whose request this node can never meet, which the job starter ends.

A prologue cannot end a job well. On the first node, Torque then delivers none of the job's output,
not even the reason. On a sister, a prologue can only requeue the job, for ever. So such a job gets
a lease that has no device and holds the reason. A sister first requeues the job once, since another
node may meet the request, and records the job in torque-refusals.json.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cgdev.context import Context
from cgdev.state import store
from cgdev.state.lease import Lease
from cgdev.system import serial

LEASE_KEY = "rejected"
MOST_KEPT = 256


class Rejection(NamedTuple):
    reason: str
    # Set for a lease of format 1, which cannot hold the reason itself.
    token: str | None = None


def reason_for(context: Context, lease: Lease) -> str | None:
    saved = load(context).get(lease.job) if lease.is_format_1 else None
    return saved.reason if saved and saved.token == lease.token else lease.notes.get(LEASE_KEY)


def is_first(context: Context, job: str, reason: str) -> bool:
    """Record a rejection. Return True if it is the job's first on this node."""
    with context.lock():
        jobs = load(context)
        if job not in jobs:
            newest = [*jobs.items(), (job, Rejection(reason))][-MOST_KEPT:]
            store.save(_path(context), {"jobs": dict(newest)})
    return job not in jobs


def load(context: Context) -> dict[str, Rejection]:
    def parse(document: dict[str, Any]) -> dict[str, Rejection]:
        return {job: serial.load(Rejection, saved) for job, saved in document["jobs"].items()}

    return store.load(_path(context), parse, "run cgdev check --repair") or {}


def _path(context: Context) -> str:
    return f"{context.run_directory}/torque-refusals.json"
