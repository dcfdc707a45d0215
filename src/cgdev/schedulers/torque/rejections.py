"""The jobs whose request this node can never meet, which the job starter ends.

A prologue cannot do that well. When it ends a job, Torque delivers none of the job's output, and so
not the reason. And on a sister it can only requeue the job, for ever. So such a job gets a lease
with no device and with the reason in its notes. A sister first requeues it once, as another node
may do, and remembers that in torque-refusals.json.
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
    # That of a lease of format 1, which has no notes.
    token: str | None = None


def reason_for(context: Context, lease: Lease) -> str | None:
    saved = load(context).get(lease.job) if lease.settings is None else None
    return saved.reason if saved and saved.token == lease.token else lease.notes.get(LEASE_KEY)


def is_first(context: Context, job: str, reason: str) -> bool:
    """True only once for each job."""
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
