"""Tells a job's owner: in its AdminComment while Slurm allows that, and else in its error file."""

from __future__ import annotations

import re
from contextlib import suppress

from cgdev.errors import NodeFaultError
from cgdev.model.faults import VERDICTS
from cgdev.schedulers import output
from cgdev.schedulers.client import field, run

# The waits are short, as the node takes no new job until the epilog ends.
SECONDS, TRIES = 3, 3
FIELD, RECORD = "\x1f", "\x1e"
FIELDS = ("JobID", "ArrayJobID", "ArrayTaskID", "HetJobID", "HetJobOffset")


def after_end(job: str, uid: str, line: str) -> None:
    """Slurm refuses to change a job that has ended, unless the job has been requeued."""
    name, comment = _read(job)
    with suppress(NodeFaultError):
        return add_comment(job, line, (name, comment))
    # The owner can forge this text, but that only selects another of the owner's own files.
    shown = run("scontrol", "show", "job", name, seconds=SECONDS)
    # From 25.11, StdErr is blank where it is the same file as StdOut.
    return output.add(uid, [field(shown, "StdErr=(.*)") or field(shown, "StdOut=(.*)")], line)


def add_comment(job: str, line: str, read: tuple[str, str] | None = None) -> None:
    """Add a line to the comment. Slurm cannot append: even AdminComment+= replaces the text.

    The job's other nodes may write at the same time, so the comment is read again afterwards.
    """
    name, comment = read or _read(job)
    for _ in range(TRIES):
        if line in comment:
            return
        text = f"AdminComment={with_line(comment, line)}"
        run("scontrol", "update", f"JobId={name}", text, seconds=SECONDS)
        name, comment = _read(job)
    if line not in comment:
        raise NodeFaultError("its AdminComment keeps being replaced")


def with_line(comment: str, line: str) -> str:
    """The line has all of the job's faults so far, so it replaces this host's earlier one."""
    host = re.escape(line.partition(", ")[0])
    verdict = f"[^;]*, (?:{'|'.join(map(re.escape, VERDICTS.values()))})"
    if earlier := re.search(f"{host}, {verdict}(?:; (?!cgdev: ){verdict})*", comment):
        return comment[: earlier.start()] + line + comment[earlier.end() :]
    return f"{comment}; {line}" if comment else line


def _read(job: str) -> tuple[str, str]:
    """A name that means this job alone, and its comment. Uses squeue: scontrol can be forged."""
    columns = "".join(f"{field}:{FIELD}," for field in FIELDS) + f"admin_comment:{RECORD}"
    options = ("--noheader", "--array", "--states=all", f"--jobs={job}", f"--Format={columns}")
    for record in run("squeue", *options, seconds=SECONDS).split(f"{RECORD}\n"):
        if record.startswith(job + FIELD):
            _, array, task, leader, offset, comment = record.split(FIELD, len(FIELDS))
            # A job's number may also stand for a whole array, or for all of a job's components.
            name = f"{array}_{task}" if task.isdecimal() else job
            name = f"{leader}+{offset}" if offset.isdecimal() else name
            return name, "" if comment == "(null)" else comment
    raise NodeFaultError("squeue does not list it")
