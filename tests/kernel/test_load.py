"""Many commands at once, and a node whose disks are full."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import pytest

import cgdev
from cgdev.cgroups import bpf
from cgdev.context import Context
from cgdev.jobs import draft, grant, release
from cgdev.model.devices import Request
from cgdev.schedulers.installation import cgdev_command
from cgdev.system import syslog
from support import scratch
from support.bench import run
from support.marks import IS_FULL, only_usual

WORKERS = 64
GRANTS = 10000 if IS_FULL else 128
WORKER = """
import json, os, random, sys, time
import cgdev
from cgdev.cgroups import v2
keywords, claims, workers, each = json.loads(sys.argv[1])
node = cgdev.Node(**keywords)
with node.grant("warm", gpus=1) as job:
    pass

def work(worker):
    rng, done, programs = random.Random(worker), 0, []
    descriptors = sorted(os.listdir("/proc/self/fd"))
    while done < each:
        try:
            job = node.grant(f"{worker}.{done}", gpus=rng.choice((1, 1, 2)))
        except cgdev.BusyError:
            time.sleep(rng.uniform(0, 0.3))
            continue
        # A directory can be made only once, so this fails for a device's second owner.
        for step in (os.mkdir, os.rmdir):
            for device in job.devices:
                step(f"{claims}/{device.name}")
        if os.path.exists(f"{job.cgroup}/cgroup.events"):
            programs += [program.id for program in v2.programs(job.cgroup)]
        job.release()
        done += 1
    assert sorted(os.listdir("/proc/self/fd")) == descriptors
    with open(f"{claims}/done{worker}", "w") as report:
        json.dump(programs, report)

for worker in range(workers):
    if os.fork() == 0:
        work(worker)
        os._exit(0)
sys.exit(any([os.wait()[1] for _ in range(workers)]))
"""


def is_loaded(program_id):
    try:
        os.close(bpf.open_program(program_id))
    except FileNotFoundError:
        return False
    return True


@pytest.mark.slow
def test_64_processes_leave_no_double_owner_cgroup_program_or_descriptor(kernel):
    kernel.configure('policy = "strict"')
    machine, claims = kernel.empty_machine(), kernel.directory / "claims"
    claims.mkdir()
    for minor in range(16):
        machine.nvidia_gpu(f"0000:{minor + 1:02x}:00.0", minor)
    each = -(-GRANTS // WORKERS)
    order = json.dumps([kernel.keywords, claims, WORKERS, each], default=str)
    run([sys.executable, "-c", WORKER, order], timeout=3600)
    programs = [i for report in claims.glob("done*") for i in json.loads(report.read_text())]
    assert len(list(claims.iterdir())) == WORKERS
    assert len(programs) == WORKERS * each * (kernel.version == 2)
    assert (kernel.node.jobs(), scratch.children(kernel.parent)) == ([], [])
    scratch.wait_until(lambda: not any(map(is_loaded, programs)))


def test_a_job_starts_with_var_and_tmp_full_and_syslog_blocked(kernel, monkeypatch):
    full = kernel.directory / "full"
    full.mkdir()
    if subprocess.call(
        ["mount", "-t", "tmpfs", "-o", "size=4k,nr_inodes=2,mode=755", "full", full]
    ):
        pytest.skip("cannot mount a tmpfs")
    try:
        (full / "filler").write_bytes(bytes(4096))
        monkeypatch.setenv("TMPDIR", str(full))
        context = Context(**kernel.keywords)
        context.lib_directory = str(full)
        monkeypatch.setattr(syslog, "SOCKET", str(kernel.directory / "log"))
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as daemon:
            daemon.bind(syslog.SOCKET)
            for _ in range(5000):
                syslog.log(syslog.INFO, "nobody reads this")
            task = kernel.prober()
            options = draft.GrantOptions(pid=task.pid, scheduler="torque")
            grant.grant(context, "j", Request(gpus=1), options)
            assert task.opens(kernel.machine) == {"nvidia2", "nvidiactl", "nvidia-uvm"}
            assert [card.name for card in context.recorded()][:2] == ["gpu0", "gpu1"]
            release.release(context, "j")
        assert os.listdir(full) == ["filler"]
    finally:
        subprocess.run(["umount", full], check=True)


def test_no_variable_directory_or_link_of_a_user_steers_a_hook(kernel):
    trap, victim = kernel.directory / "trap", kernel.directory / "victim"
    trap.mkdir()
    for name in ("sitecustomize", "cgdev", "gc", "errno", "fcntl"):
        (trap / f"{name}.py").write_text(f"open('{victim}', 'a').write('{name}')")
    victim.write_text("")
    names = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "HWLOC_FSROOT", "HWLOC_XMLFILE", "HOME")
    variables = {**dict.fromkeys(names, str(trap)), "PYTHONINSPECT": "1", "PYTHONWARNINGS": "error"}
    hook = cgdev_command(kernel.keywords)
    assert "gpu3" in run([*hook, "grant", "j", "--gpus=4"], env=variables, cwd=trap).stdout

    (kernel.state / "leases.json.new").symlink_to(victim)
    assert "cannot write" in run([*hook, "grant", "k"], 69).stderr
    for path in (kernel.state, kernel.state / "leases.json"):
        path.chmod(0o777)
        assert "others can write" in run([*hook, "release", "j"], 69).stderr
        path.chmod(0o755)
    assert victim.read_text() == ""


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2] if IS_FULL else [2], ids="v{}".format)
def test_200_grants_at_once_and_then_200_releases_on_two_busy_cores(kernel):
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    with contextlib.ExitStack() as stack:

        def start(*command):
            pinned = ["taskset", "-c", cores, *command]
            process = stack.enter_context(subprocess.Popen(pinned, stdout=subprocess.DEVNULL))
            stack.callback(process.kill)
            return process

        for _ in range(2):
            start("sh", "-c", "while :; do :; done")
        tasks = [start("sleep", "3600") for _ in range(200)]
        grants = [start(*kernel.command("grant", t.pid, f"--pid={t.pid}")) for t in tasks]
        assert [process.wait() for process in grants] == [0] * 200
        assert len(kernel.node.jobs()) == 200
        releases = [start(*kernel.command("release", task.pid)) for task in tasks]
        assert [process.wait() for process in releases] == [0] * 200
        assert {task.wait() for task in tasks} == {-9}
    assert (kernel.node.jobs(), scratch.children(kernel.parent)) == ([], [])


@pytest.mark.slow
def test_more_leftover_processes_than_descriptors_are_all_killed(kernel):
    job = kernel.start("j", gpus=1)
    for _ in range(40):
        job.ask("spawn")
    run(["prlimit", "--nofile=32", *kernel.command("release", "j")])
    assert scratch.children(kernel.parent) == []


@pytest.mark.slow
@only_usual
@pytest.mark.parametrize("is_removed", [True, False], ids=["removed", "left-empty"])
def test_joins_from_short_lived_cgroups_do_not_grow_the_ledger(kernel, is_removed):
    node = cgdev.Node(**{**kernel.keywords, "cgroup_parent": None})
    job, sizes = node.grant("j", gpus=1), []
    for number in range(100, 150):
        (cgroup := kernel.parent / str(number)).mkdir()
        with subprocess.Popen(["sleep", "1000"]) as process:
            (cgroup / "cgroup.procs").write_text(str(process.pid))
            job.join(process.pid)
            process.kill()
        for each in [*scratch.children(cgroup), cgroup] if is_removed else ():
            each.rmdir()
        sizes.append((kernel.state / "leases.json").stat().st_size)
    assert sizes[-1] < sizes[35] + 100
    job.release()
    assert list(kernel.parent.glob("*/cgdev-*")) == []
