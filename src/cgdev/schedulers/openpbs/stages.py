"""How far each job has come on this node, in one small file a job.

A launch that finds no lease must tell a job that is older than the hook, which goes on running,
from one that has lost its lease, which must not run unconfined. Only the first has no file here.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable

from cgdev.context import Context
from cgdev.errors import NodeFaultError, cause_with_path
from cgdev.state import leases
from cgdev.system import files

# The job has had a lease; it needs none; or it was refused or has ended.
LEASED, EXEMPT, CLOSED = "leased", "exempt", "closed"
# The daemon lists a job only once the server has committed it, some time after its begin.
KEPT_SECONDS = 600


def read(context: Context, job: str) -> str | None:
    try:
        return files.read_text(_path(context, job))
    except FileNotFoundError:
        return None


def write(context: Context, job: str, stage: str) -> None:
    path = _path(context, job)
    try:
        with context.lock():
            files.make_directory(_directory(context))
            files.write_atomically(path, stage.encode())
    except OSError as error:
        raise NodeFaultError(f"cannot record job {job}: {cause_with_path(error)}") from None


def forget_all_but(context: Context, jobs: Iterable[str]) -> None:
    """The caller holds the lock."""
    kept = set(map(_name, jobs))
    directory = _directory(context)
    for name in os.listdir(directory) if os.path.isdir(directory) else ():
        path = f"{directory}/{name}"
        if name not in kept and os.stat(path).st_mtime < time.time() - KEPT_SECONDS:
            os.unlink(path)


def _directory(context: Context) -> str:
    return f"{context.run_directory}/openpbs"


def _path(context: Context, job: str) -> str:
    leases.check_job_id(job)
    return f"{_directory(context)}/{_name(job)}"


def _name(job: str) -> str:
    # An id can be longer than a file's name, but it starts with the number that sets it apart.
    return f"{job[:200]}.job"
