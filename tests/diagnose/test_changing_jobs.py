"""`explain` on a job that is starting, ending, frozen or stopped."""

import os
import signal
import subprocess

import pytest

import cgdev
from cgdev.cgroups import probe
from cgdev.diagnose import filter_chain
from support import scratch
from support.marks import only_v2

SLOW_START = """
import time
from cgdev.cgroups import filters
enforce = filters.enforce
filters.enforce = lambda *given: (print(flush=True), time.sleep(1), enforce(*given))
node.grant("j", gpus=1)
"""


def problems(findings):
    return [(finding.severity, finding.cause) for finding in findings if finding.severity != "ok"]


def test_a_job_whose_filter_is_on_its_way_is_not_called_unconfined(kernel):
    with subprocess.Popen(kernel.python(SLOW_START), stdout=subprocess.PIPE) as grant:
        grant.stdout.readline()
        assert problems(kernel.node.explain("j")) == []


def test_a_job_that_ends_meanwhile_has_no_lease(kernel, monkeypatch):
    job, look = kernel.start("j", gpus=1).job, filter_chain.Filters
    monkeypatch.setattr(filter_chain, "Filters", lambda *given: (job.release(), look(*given))[1])
    with pytest.raises(cgdev.BadInputError, match="has no lease"):
        kernel.node.explain("j")


def test_a_job_that_waits_for_its_last_process_is_said_to_have_ended(kernel):
    job, own = kernel.node.grant("j", gpus=1), kernel.parent / "own"
    own.mkdir()
    job.confine(own)
    (own / "cgroup.procs").write_text(str(kernel.prober().pid))
    with pytest.raises(cgdev.BusyError):
        job.release()
    assert "job j has ended" in kernel.cgdev("explain", "j").stdout


@only_v2
def test_a_frozen_job_is_explained_as_far_as_it_can_be(kernel, monkeypatch):
    monkeypatch.setattr(probe, "SECONDS", 0.3)
    task = kernel.start("j", gpus=1)
    os.kill(task.pid, signal.SIGSTOP)
    assert problems(kernel.node.explain("j")) == []
    (cgroup,) = kernel.parent.glob("cgdev-*")
    (cgroup / "cgroup.freeze").write_text("1")
    scratch.wait_until(lambda: "frozen 1" in (cgroup / "cgroup.events").read_text())
    findings = kernel.node.explain("j")
    assert (problems(findings), "frozen" in findings[0].message) == (
        [("warning", "incomplete")],
        True,
    )
    assert (cgroup / "cgroup.procs").read_text().split() == [str(task.pid)]
