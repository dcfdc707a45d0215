"""How far each job has come on this node, in one small file a job.

A launch that finds no lease must tell a job that is older than the hook, which goes on running,
from one that has lost its lease, which must not run unconfined. Only the first has no file here.
"""

from __future__ import annotations

import os
import time

from cgdev import files, node
from cgdev.errors import NodeFaultError, cause_with_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from cgdev.site import Site

# The job has had a lease; it needs none; or it was refused or has ended.
LEASED, EXEMPT, CLOSED = "leased", "exempt", "closed"
# The daemon lists a job only once the server has committed it, some time after its begin.
KEPT_SECONDS = 600


def read(site: Site, job: str) -> str | None:
    try:
        return files.read_text(_path(site, job))
    except FileNotFoundError:
        return None


def write(site: Site, job: str, stage: str) -> None:
    path = _path(site, job)
    try:
        with site.lock():
            files.make_directory(_directory(site))
            files.write_atomically(path, stage.encode())
    except OSError as error:
        raise NodeFaultError(f"cannot record job {job}: {cause_with_path(error)}") from None


def forget_all_but(site: Site, jobs: Iterable[str]) -> None:
    """The caller holds the lock."""
    kept = set(map(_name, jobs))
    directory = _directory(site)
    for name in os.listdir(directory) if os.path.isdir(directory) else ():
        path = f"{directory}/{name}"
        if name not in kept and os.stat(path).st_mtime < time.time() - KEPT_SECONDS:
            os.unlink(path)


def _directory(site: Site) -> str:
    return f"{site.run_directory}/openpbs"


def _path(site: Site, job: str) -> str:
    node.check_job_id(job)
    return f"{_directory(site)}/{_name(job)}"


def _name(job: str) -> str:
    # An id can be longer than a file's name, but it starts with the number that sets it apart.
    return f"{job[:200]}.job"
