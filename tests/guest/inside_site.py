"""A node as a site has it: the package, systemd, Slurm's own units, auth/slurm, NVIDIA's driver.

The cards can never start. So NVML's library is absent, as it would find that out, and the jobs
probe with access(2), which meets the cgroup's filter and not the driver. The tests run in order.
"""

import os
import re
import shutil
import socket
from pathlib import Path

import pytest
from slurm_cluster import ALICE, AUTH_SLURM, BOB, HOME, PATIENCE, RIG, Client, script

from support import guest, nvidia_driver, systemd
from support.bench import run

ETC, HOOKS = Path("/etc/slurm"), Path("/usr/local/lib/cgdev")
MANUAL = (guest.TESTS.parent / "docs/slurm.md").read_text()
SLURM_CONF = f"""\
ClusterName=site
SlurmctldHost=guest
SlurmUser=slurm
StateSaveLocation={RIG}/slurm/controller
SlurmdSpoolDir={RIG}/slurm/spool
SlurmctldPidFile=/run/slurmctld/pid
SlurmctldLogFile={RIG}/slurm/controller.log
SlurmdLogFile={RIG}/slurm/guest.log
{AUTH_SLURM}
MailProg=/bin/true
MessageTimeout=100
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
PrologFlags=contain
GresTypes=gpu
NodeName=guest Sockets=1 CoresPerSocket=2 RealMemory=1000 {{counts}}
PartitionName=all Nodes=ALL Default=YES State=UP
"""
PROBE = """#!/bin/bash
for file in /dev/nvidia[0-9]; do ! test -w $file || echo ${file#/dev/}; done > $1.part
mv $1.part $1
"""


def steps_of_the_manual(site, first_words):
    (block,) = re.findall(rf"(?s)```sh\n({re.escape(first_words)}.*?)```", MANUAL)
    done = run(["timeout", str(PATIENCE), "bash", "-exc", block], None, timeout=None)
    assert done.returncode == 0, f"{done.stderr}\n{site.logs()}"


def cgdev(*words, status=0):
    return run(["/usr/bin/cgdev", *words], status, timeout=600).stdout


class Site(Client):
    def __init__(self):
        super().__init__()
        script(RIG / "probe", PROBE)
        shutil.rmtree(ETC, ignore_errors=True)
        for directory in (ETC, RIG / "slurm/controller"):
            directory.mkdir(parents=True)
        (ETC / "slurm.key").write_bytes(os.urandom(64))
        (ETC / "slurm.key").chmod(0o600)
        for path in (ETC / "slurm.key", RIG / "slurm", RIG / "slurm/controller"):
            shutil.chown(path, "slurm", "slurm")

        nvidia_driver.install()
        run([*guest.dpkg(RIG), "--install", os.environ["CGDEV_DEB"]], timeout=900)
        systemd.systemctl("start", "dbus", "cgdev-prepare")
        (ETC / "gres.conf").write_text(gres := cgdev("export", "gres"))
        (ETC / "slurm.conf").write_text(SLURM_CONF.format(counts=re.search(r"Gres=.*", gres)[0]))
        # Only cgdev confines the jobs.
        (ETC / "cgroup.conf").write_text("ConstrainDevices=no\n")
        steps_of_the_manual(self, "mkdir -p /usr/local/lib/cgdev")
        systemd.systemctl("start", "slurmctld"), systemd.systemctl("start", "slurmd")
        self.wait_until_idle()

    def wait_until_idle(self):
        self.wait(lambda: self.states() == {"guest": "idle"})

    def allowed(self, name):
        self.wait((HOME / name).exists)
        return (HOME / name).read_text().split()


@pytest.fixture(scope="module")
def site():
    return Site()


def test_two_users_jobs_run_at_once_each_on_its_own_card_and_leave_the_node_idle(site):
    lines = "probe $USER", "srun probe $USER-step", "hold end"
    jobs = [
        site.sbatch("--gres=gpu:1", *lines, env={"USER": name}, user=user)
        for name, user in {"alice": ALICE, "bob": BOB}.items()
    ]
    assert [site.allowed(name) for name in ("alice", "alice-step", "bob", "bob-step")] == [
        *[["nvidia0"]] * 2,
        *[["nvidia1"]] * 2,
    ]
    assert [site.state(job) for job in jobs] == ["RUNNING", "RUNNING"]
    assert cgdev("list", "-o", "STATE,USERS").split()[2:] == [
        "leased",
        "alice",
        "leased",
        "bob",
        "free",
        "-",
    ]
    assert "ok: 3 GPUs; mode enforce" in cgdev("check")
    # The node's commands fall back on the controller's socket, which is on this host too.
    with socket.socket(socket.AF_UNIX) as client:
        client.connect("/run/slurm/sack.socket")

    site.let_go("end")
    assert [site.outcome(job) for job in jobs] == ["COMPLETED", "COMPLETED"]
    site.wait_until_idle()
    assert cgdev("list", "-o", "STATE").split()[1:] == ["free"] * 3
    assert "worked out from Slurm's files" not in (RIG / "slurm/guest.log").read_text()


def test_the_setup_turns_the_one_timer_on_and_systemd_executes_no_script_of_the_hooks(site):
    """SELinux would forbid that in their directory."""
    timers = systemd.systemctl("list-timers", "--no-legend", "cgdev*")
    assert re.findall(r"\S+\.timer", timers) == ["cgdev-health.timer"]
    assert not list(HOOKS.glob("*.service"))
    systemd.systemctl("start", "cgdev-health.service")


def test_the_manuals_steps_run_on_without_a_bad_gpu_and_bring_it_back(site):
    cgdev("offline", "gpu1", "--reason", "fan")
    steps_of_the_manual(site, "node=")
    site.wait_until_idle()
    job = site.sbatch("--gres=gpu:2", "probe two")
    assert (site.allowed("two"), site.outcome(job)) == (["nvidia0", "nvidia2"], "COMPLETED")
    assert "GRES leave out" not in cgdev("check")

    cgdev("online", "gpu1")
    assert "warning: Slurm's GRES leave out gpu1" in cgdev("check")
    steps_of_the_manual(site, "node=")
    site.wait_until_idle()
    job = site.sbatch("--gres=gpu:3", "probe three")
    assert (len(site.allowed("three")), site.outcome(job)) == (3, "COMPLETED")


def test_slurm_detects_the_cards_itself_and_its_daemon_stays_on_its_own_core(site):
    conf = ETC / "slurm.conf"
    conf.write_text(conf.read_text().replace(" RealMemory", " CpuSpecList=0 RealMemory"))
    (ETC / "cgroup.conf").write_text("ConstrainCores=yes\n")
    (ETC / "gres.conf").write_text("AutoDetect=nvidia\n")
    for words in ("stop slurmd", "restart slurmctld", "start slurmd"):
        systemd.systemctl(*words.split())
    job = site.sbatch("--gres=gpu:2", "probe detected")
    assert (site.allowed("detected"), site.outcome(job)) == (["nvidia0", "nvidia1"], "COMPLETED")
    assert "worked out from Slurm's files" not in (RIG / "slurm/guest.log").read_text()
    daemon = systemd.systemctl("show", "--value", "--property=MainPID", "slurmd")
    assert os.sched_getaffinity(int(daemon)) == {0}


def test_after_one_job_has_met_a_card_that_cannot_start_the_next_waits_and_the_node_says_why(site):
    victim = site.sbatch("--gres=gpu:1", ": < /dev/nvidia0")
    assert site.outcome(victim) == "FAILED"
    assert "gpu0 had start-failed" in site.ask("scontrol", "show", "job", victim)
    following = site.sbatch("--gres=gpu:1", "touch ran")
    site.wait(lambda: site.states() == {"guest": "drained"})
    assert "can start none of this node's cards" in site.ask("sinfo", "-hRo%E")
    site.wait(lambda: site.state(following) == "PENDING")
    assert not (HOME / "ran").exists()
