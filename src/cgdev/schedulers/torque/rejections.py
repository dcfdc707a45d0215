"""Remembers the jobs whose request this node can never meet, for the job starter to end them.

A prologue cannot do that well. When it ends a job, Torque delivers none of the job's output, and so
not the reason. And on a sister it can only requeue the job, for ever. So such a job is confined
with no device, and the starter stops it. A sister first requeues it once: another node may do.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cgdev.context import Context
from cgdev.state import store

MOST_KEPT = 256


class Refusal(NamedTuple):
    reason: str
    # That of the empty lease, once the job has one.
    token: str | None = None


def load(context: Context) -> dict[str, Refusal]:
    def parse(document: dict[str, Any]) -> dict[str, Refusal]:
        return {job: Refusal(**kept) for job, kept in document["jobs"].items()}

    return store.load(_path(context), parse, "remove it") or {}


def note(context: Context, job: str, refusal: Refusal) -> None:
    with context.lock():
        jobs = {other: kept for other, kept in load(context).items() if other != job}
        jobs[job] = refusal
        store.save(_path(context), {"jobs": dict([*jobs.items()][-MOST_KEPT:])})


def _path(context: Context) -> str:
    return f"{context.run_directory}/torque-refusals.json"
