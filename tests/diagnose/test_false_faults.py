"""A fault drains a node, so none is reported for what is no fault, or for what cannot be seen."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from cgdev.cgroups import mounts
from cgdev.context import Context
from cgdev.jobs import membership
from cgdev.state.marks import Marks, Reset
from cgdev.system import processes
from support import families, filters, openable, scratch
from support.marks import only_v1, only_v2

pytestmark = openable.ALONE

ALICE = 4242
HEADLESS = f"""
import ctypes, os, sys, threading
libc = ctypes.CDLL(None)
input()
os.open(sys.argv[1], os.O_RDWR)
os.setresuid({ALICE}, {ALICE}, {ALICE})
threading.Thread(target=input).start()
libc.pthread_exit(None)
"""


def problems(findings):
    return [(finding.severity, finding.cause) for finding in findings if finding.severity != "ok"]


def test_a_process_whose_main_thread_has_exited_is_where_its_other_threads_are(kernel):
    """So is each one that has been killed, while a thread waits for the driver's clean-up."""
    card = openable.add(kernel)
    job = kernel.node.grant("7", devices="card0", user=str(ALICE))
    with subprocess.Popen([sys.executable, "-c", HEADLESS, card], stdin=subprocess.PIPE) as task:
        try:
            job.join(task.pid)
            os.write(task.stdin.fileno(), b"\n")
            scratch.wait_until(lambda: processes.status(task.pid)[0] == b"Z")
            # A further job's cgroup would be made here, and not below the root.
            assert mounts.for_jobs(kernel.parent).cgroup_of(task.pid) == job.cgroup
            assert problems(kernel.node.check()) == []
            assert problems(kernel.node.explain("7")) == []
            (kernel.parent / "cgroup.procs").write_text(str(task.pid))
            assert ("fault", "process-outside") in problems(kernel.node.check())
        finally:
            task.kill()


@only_v1
def test_a_denial_above_the_job_is_no_lost_confinement(kernel):
    kernel.start("7", devices="gpu0")
    filters.refuse(kernel.parent, 1, 195, 2)
    assert problems(kernel.node.check()) == [("warning", "filter-changed")]


@pytest.mark.slow
@only_v1
def test_a_repaired_list_is_still_sound_when_its_cgroup_is_empty(kernel):
    job, task = kernel.node.grant("7", devices="gpu0"), kernel.prober()
    job.join(task.pid)
    Path(job.cgroup, "devices.allow").write_text("a")
    assert problems(kernel.node.check(repair=True)) == []
    task.end()
    assert problems(kernel.node.check()) == [("warning", "lease-without-job")]
    Path(job.cgroup, "devices.allow").write_text("a")
    assert ("fault", "filter-removed") in problems(kernel.node.check())


@only_v2
def test_where_the_cgroups_are_not_mounted_no_process_is_said_to_be_outside(kernel):
    card = openable.add(kernel)
    task = kernel.start("7", devices="card0")
    task.ask("become", ALICE)
    openable.hold(task, card)
    ledger = Context(**kernel.keywords).ledger()
    ledger.leases["7"].cgroups[0].mount[0] = str(kernel.directory / "absent")
    ledger.save()
    assert set(problems(kernel.node.check())) == {("warning", "incomplete")}
    assert "is not mounted here" in kernel.cgdev("explain", "--pid", task.pid, status=69).stderr


@only_v2
@pytest.mark.parametrize("change", ["ends", "begins"])
def test_a_card_is_not_missing_while_its_reset(kernel, monkeypatch, change):
    context, card = Context(**kernel.keywords), kernel.devices()["gpu1"]
    resetting = Marks(resets={card.uuid: Reset(processes.find(os.getpid()), "")})
    before, after = (resetting, Marks()) if change == "ends" else (Marks(), resetting)
    context.marks_file().save(before)
    families.unplug(kernel.machine, card.pci)
    scan = Context.brief_scan
    monkeypatch.setattr(
        Context,
        "brief_scan",
        lambda *a, **k: (scan(*a, **k), context.marks_file().save(after))[0],
    )
    assert problems(kernel.node.check()) == [("warning", "device-offline")]


@pytest.mark.parametrize("step", ["account", "environments"])
def test_explain_turns_to_another_process_when_the_youngest_exits(kernel, monkeypatch, step):
    first, last = kernel.start("7", devices="gpu0"), kernel.prober()
    first.job.join(last.pid)
    last.ask("become", ALICE)
    read = getattr(membership, step)
    monkeypatch.setattr(membership, step, lambda *given: (last.end(), read(*given))[1])
    findings = kernel.node.explain("7")
    assert (problems(findings), f"pid {first.pid} " in findings[1].message) == ([], True)
