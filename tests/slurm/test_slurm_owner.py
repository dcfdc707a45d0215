"""The note of a fault, in the cases that the guest's Slurm 22.05 does not show."""

import pytest

from cgdev.model import faults
from cgdev.schedulers.slurm import owner
from support.kmsg import Log
from support.marks import only_v2

SCONTROL = """#!/bin/sh
[ "$1" = show ] || {{ echo Job has already finished >&2; exit 1; }}
printf 'JobId=7\\n   StdErr={error}\\n   StdIn=/dev/null\\n   StdOut={home}/out\\n'
"""


def line(host, **blames):
    found = [{"device": "gpu0", "code": code, "blame": blame} for code, blame in blames.items()]
    return f"cgdev: on {host}, {faults.as_line(found)}"


def test_a_later_step_replaces_only_its_own_hosts_line():
    first, other = line("n1", a="card", b="job"), line("n11", a="job")
    later = line("n1", a="card", b="job", c="job", d="unknown")
    assert owner.with_line(f"a; b; {first}; {other}; c", later) == f"a; b; {later}; {other}; c"
    assert owner.with_line(other, first) == f"{other}; {first}"


@only_v2
@pytest.mark.parametrize("name", ["err", "out"])
def test_a_job_that_has_ended_gets_it_in_its_error_file_or_else_in_its_output(slurm, name):
    home = slurm.bench.directory / "home"
    home.mkdir()
    for each in ("err", "out"):
        (home / each).touch()
        (home / each).chmod(0o666)
    slurm.prolog(7, "2")
    error = home / "err" if name == "err" else ""
    slurm.write("scontrol", SCONTROL.format(error=error, home=home))
    (slurm.etc / "scontrol").chmod(0o755)
    slurm.scontrol.set(
        queue=owner.FIELD.join(["7", "7", "N/A", "N/A", "N/A", f"(null){owner.RECORD}"])
    )
    Log(slurm.bench.machine).xid("18", 31)
    slurm.epilog(7)
    assert [p.name for p in home.iterdir() if "gpu0 had xid-31" in p.read_text()] == [name]
