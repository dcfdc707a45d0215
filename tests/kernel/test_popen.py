"""A program that embeds the library starts its jobs' processes."""

import grp
import os
import pwd
import re
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cgdev
from cgdev.cgroups import tree
from support import scratch
from support.bench import run
from support.marks import IS_FULL, only_usual, only_v2

TOP = Path(__file__).parents[2]
NOBODY = pwd.getpwnam("nobody")
PIPE = {"stdout": subprocess.PIPE, "text": True}
# Linked statically, it has nothing to load before it asks.
FIRST_CALL = """
#include <unistd.h>
int main(void) {
    int other = access(OTHER, R_OK | W_OK), own = access(OWN, R_OK | W_OK);
    return (other == 0) + 2 * (own != 0) + 4 * (getuid() == 0);
}
"""


def output(job, script, *words, **options):
    return job.popen(["sh", "-c", script, *map(str, words)], **PIPE, **options).communicate()[0]


def readable(kernel):
    return f"for n in 0 1 2 3; do test -r {kernel.machine.root}/dev/nvidia$n && echo $n; done; :"


@pytest.mark.slow
@pytest.mark.parametrize(
    "count", [40, pytest.param(1000 if IS_FULL else 200, marks=pytest.mark.slow)]
)
def test_children_from_8_threads_are_confined_at_their_first_instruction(kernel, count):
    program, dev = kernel.directory / "first-call", kernel.machine.root / "dev"
    paths = [f'-DOWN="{dev}/nvidia2"', f'-DOTHER="{dev}/nvidia0"']
    run(["gcc", "-static", "-xc", "-", "-o", program, *paths], input=FIRST_CALL)
    assert subprocess.call([program], user=NOBODY.pw_uid) == 1

    node, before = kernel.node, sorted(os.listdir("/proc/self/fd"))
    with node.grant("other", devices="gpu1"), node.grant("j", devices="gpu0") as job:
        with ThreadPoolExecutor(8) as threads:
            statuses = threads.map(
                lambda _: job.popen([program], user="nobody").wait(), range(count)
            )
            assert list(statuses) == [0] * count
        assert scratch.members(job.cgroup) == []
    assert (node.jobs(), scratch.children(kernel.parent)) == ([], [])
    assert sorted(os.listdir("/proc/self/fd")) == before


@only_v2
def test_it_takes_popens_options_and_adds_the_jobs_variables(kernel):
    job = kernel.node.grant("j", devices="gpu2")
    given = {"KEPT": "a b", b"BYTES": b"b", "ROCR_VISIBLE_DEVICES": "5"}
    script = "echo $KEPT $BYTES $CUDA_VISIBLE_DEVICES ${ROCR_VISIBLE_DEVICES-unset} $PWD $(umask)"
    options = {"env": given, "cwd": "/usr", "preexec_fn": lambda: os.umask(0o027)}
    assert output(job, script, **options) == "a b b 0 unset /usr 0027\n"
    assert job.environ()["PATH"] == os.environ["PATH"]
    assert job.environ({"NVIDIA_VISIBLE_DEVICES": "all"}) == {
        name: value for name, value in job.env.items() if value is not None
    }


@only_v2
@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ({"user": "nobody"}, f"{NOBODY.pw_uid} {NOBODY.pw_gid}"),
        ({"user": 4242}, "4242 65534"),
        ({"user": 4242, "group": 7, "extra_groups": [grp.getgrgid(1).gr_name]}, "4242 7 1"),
        ({"group": 7, "extra_groups": []}, "0 7"),
    ],
)
def test_a_user_keeps_none_of_roots_groups(kernel, options, ids):
    assert output(kernel.node.grant("j"), "echo $(id -u) $(id -G)", **options) == f"{ids}\n"


def test_a_failure_raises_and_starts_nothing(kernel, monkeypatch):
    job, proof = kernel.node.grant("j", gpus=1), kernel.directory / "it-ran"
    for user in ("no-such-user", -1, (1 << 32) - 1):
        with pytest.raises(cgdev.BadInputError, match="unknown user"):
            job.popen(["touch", proof], user=user)
    with pytest.raises(FileNotFoundError):
        job.popen(["no-such-command"])
    with pytest.raises(cgdev.BadInputError, match="has no lease"):
        kernel.node.grant("j", gpus=1, dry_run=True).popen(["touch", proof])

    # The kernel itself refuses: the cgroup goes while the child is on its way.
    enter = tree.enter
    monkeypatch.setattr(tree, "enter", lambda path, pid: (os.rmdir(path), enter(path, pid)))
    with pytest.raises(cgdev.NodeFaultError, match=r"cannot move pid .*\(ENOENT\)"):
        job.popen(["touch", proof])
    job.release()
    with pytest.raises(cgdev.BadInputError, match="has no lease"):
        job.popen(["touch", proof])
    assert (proof.exists(), scratch.children(kernel.parent)) == (False, [])


@only_usual
def test_the_child_stays_below_its_callers_cgroup(kernel):
    program = f"""
import os, pathlib
pathlib.Path({str(kernel.parent)!r}, "cgroup.procs").write_text(str(os.getpid()))
with cgdev.Node(cgroup_parent=None).grant("j", devices="gpu1") as job:
    job.popen({readable(kernel)!r}, shell=True).wait()
    print(os.path.dirname(job.cgroup))
"""
    assert run(kernel.python(program)).stdout == f"0\n{kernel.parent}\n"


@only_v2
@pytest.mark.filterwarnings("ignore:cannot lift the locked-memory")
def test_the_limit_for_rdma_is_lifted_before_root_is_dropped(kernel):
    soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, hard))
    try:
        assert output(kernel.node.grant("j", rdma=True), "ulimit -l", user="nobody") != "0\n"
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (soft, hard))


@pytest.mark.slow
def test_check_notices_a_child_that_was_taken_out_of_its_job(kernel):
    with kernel.node.grant("j", gpus=1).popen(["cat"], stdin=subprocess.PIPE) as child:
        (kernel.parent / "cgroup.procs").write_text(str(child.pid))
        assert "process-outside" in [finding.cause for finding in kernel.node.check()]


def test_devices_can_be_named_by_their_objects(root_bench):
    node = root_bench.node
    devices = node.devices()
    for given in ([devices[5], "gpu0,gpu1"], devices[2]):
        names = [device.name for device in node.grant("j", devices=given, dry_run=True).devices]
        assert names == (["gpu2"] if given is devices[2] else ["gpu0", "gpu1", devices[5].name])


@pytest.mark.slow
def test_a_type_checker_knows_the_states_kinds_and_severities(tmp_path):
    pytest.importorskip("mypy")
    wrong = ["d.state == 'fre'", "d.kind == 'GPU'", "f.severity == 'error'", "j.state == 'over'"]
    right = ["d.state == 'free'", "n.grant('j', devices=[d, 'gpu0']).popen(['true']).wait()"]
    start = "import cgdev\nn: cgdev.Node; d: cgdev.Device; f: cgdev.Finding; j: cgdev.Job"
    program = "\n".join([start, *(f"print({line})" for line in wrong + right)])
    said = run([sys.executable, "-m", "mypy", "--strict", "-c", program], 1, cwd=tmp_path).stdout
    assert re.findall(r"<string>:(\d+): error", said) == ["3", "4", "5", "6"]


@pytest.mark.slow
def test_a_type_checker_refuses_what_would_fail_on_a_record(tmp_path):
    pytest.importorskip("mypy")
    wrong = ["level, codes, message = h", "d[0]", "d.nodes[0][0]", "d.family"]
    start = "import cgdev\nd: cgdev.Device; h: cgdev.Health"
    program = "\n".join([start, *wrong, "print(d.nodes[0].path, h.level, h.as_json())"])
    said = run([sys.executable, "-m", "mypy", "--strict", "-c", program], 1, cwd=tmp_path).stdout
    assert set(re.findall(r"<string>:(\d+): error", said)) == {"3", "4", "5", "6"}


def test_the_manuals_example_confines_its_program(kernel):
    example = re.search(r"(?s)```python\n(.*?)```", (TOP / "docs/library.md").read_text())[1]
    (kernel.directory / "python").write_text(f"#!/bin/sh\n/usr/bin/id -un\n{readable(kernel)}\n")
    (kernel.directory / "python").chmod(0o755)
    command = kernel.python(example.replace("alice", "nobody"))
    assert run(command, env={"PATH": str(kernel.directory)}).stdout == "nobody\n0\n2\n"
    assert (kernel.node.jobs(), scratch.children(kernel.parent)) == ([], [])


def work_queue(kernel, program):
    return kernel.python(f"import sys; sys.path[:0] = [{str(TOP / 'examples')!r}]\n{program}")


def test_the_work_queue_gives_no_gpu_two_owners(kernel):
    claims = kernel.directory / "claims"
    claims.mkdir()
    claims.chmod(0o777)
    claim = f"cd {claims} && mine=$({readable(kernel)}) && mkdir $mine && sleep 0.1 && rmdir $mine"
    counts = [2, 1, 4, 1, 3, 1, 9]
    tasks = [f"{count}:{claim} && echo $mine | wc -w" for count in counts]
    program = "import runpy; runpy.run_module('work_queue', run_name='__main__')"
    done = run([*work_queue(kernel, program), "nobody", *tasks], 1)
    assert sorted(map(int, done.stdout.split())) == sorted(counts[:-1])
    assert "cannot give 9 GPUs: this node has 4" in done.stderr
    assert (kernel.node.jobs(), scratch.children(kernel.parent)) == ([], [])


@only_v2
def test_a_task_of_the_work_queue_that_is_cancelled_leaves_no_lease(kernel):
    program = """
import asyncio, work_queue
async def main():
    queue = work_queue.WorkQueue(node, "nobody")
    for delay in range(0, 40, 4):
        task = asyncio.ensure_future(queue.run("j", 1, "sleep 1000"))
        await asyncio.sleep(delay / 1000)
        task.cancel()
        await asyncio.wait([task])
        print(task.cancelled(), node.jobs())
asyncio.run(main())
"""
    assert run(work_queue(kernel, program)).stdout == "True []\n" * 10


def test_a_handler_that_raises_leaves_no_program_running(kernel):
    def time_out(*_):
        raise TimeoutError

    job, caller = kernel.node.grant("j", gpus=1), os.getpid()
    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError):
            job.popen(["sleep", "100"], preexec_fn=lambda: os.kill(caller, signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert next(kernel.parent.glob("cgdev-*/cgroup.procs")).read_text() == ""
