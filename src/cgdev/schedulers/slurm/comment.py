"""Adds a line to a job's AdminComment, which its owner sees in scontrol and sacct."""

from __future__ import annotations

from cgdev.errors import NodeFaultError
from cgdev.schedulers.client import run

# The epilog keeps the node from its next job meanwhile.
SECONDS, TRIES = 5, 3
FIELD, RECORD = "\x1f", "\x1e"
FIELDS = ("JobID", "ArrayJobID", "ArrayTaskID", "HetJobID", "HetJobOffset")


def add(job: str, line: str) -> None:
    """Slurm cannot append: where it accepts AdminComment+=, that replaces the text.

    The job's other nodes may write at the same time, so the comment is read again afterwards.
    """
    for _ in range(TRIES):
        name, comment = _read(job)
        if line in comment:
            return
        text = f"{comment}; {line}" if comment else line
        run("scontrol", "update", f"JobId={name}", f"AdminComment={text}", seconds=SECONDS)


def _read(job: str) -> tuple[str, str]:
    """A name for this job alone, and its comment. The job's owner can forge scontrol's text."""
    columns = "".join(f"{field}:{FIELD}," for field in FIELDS) + f"admin_comment:{RECORD}"
    options = ("--noheader", "--array", "--states=all", f"--jobs={job}", f"--Format={columns}")
    for record in run("squeue", *options, seconds=SECONDS).split(f"{RECORD}\n"):
        if record.startswith(job + FIELD):
            _, array, task, leader, offset, comment = record.split(FIELD, len(FIELDS))
            # Its number may also stand for a whole array, or for all of a job's components.
            name = f"{array}_{task}" if task.isdecimal() else job
            name = f"{leader}+{offset}" if offset.isdecimal() else name
            return name, "" if comment == "(null)" else comment
    raise NodeFaultError("squeue does not list it")
