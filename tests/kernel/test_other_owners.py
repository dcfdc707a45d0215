"""cgdev only narrows: other owners' filters stay in force, and updates give no wrong answer."""

import errno
import os
import resource
import subprocess
import sys

import pytest

import cgdev
from cgdev.cgroups import bpf, program, v1
from cgdev.context import Context
from cgdev.jobs import confine
from cgdev.model.whitelist import Rule, Whitelist
from support import filters, scratch
from support.marks import only_v1, only_v2

HAMMER = """
import os, select, sys
print(flush=True)
sys.stdin.readline()
print(flush=True)
rounds = wrong = 0
while not select.select([0], [], [], 0)[0]:
    rounds += 1
    wrong += not (os.access("/dev/null", os.W_OK) and os.access(sys.argv[1], os.W_OK))
    wrong += os.access(sys.argv[2], os.W_OK)
print(rounds, wrong)
"""


def opens(job, kernel, *names):
    return [job.access(kernel.machine.root / "dev" / name) for name in names]


def test_what_the_parent_refuses_stays_refused_and_its_neighbours_stay_open(kernel):
    kernel.machine.node("fuse", 10, 229)
    kernel.machine.node("tun", 10, 200)
    filters.refuse(kernel.parent, kernel.version, 10, 200)
    job = kernel.start("j", devices="gpu1")
    assert opens(job, kernel, "tun", "fuse", "nvidia0", "nvidia1") == ["EPERM", "ok", "ok", "EPERM"]
    kernel.node.grant("j", devices="gpu1")
    assert opens(job, kernel, "tun", "fuse") == ["EPERM", "ok"]


def test_not_even_a_lease_opens_what_the_parent_refuses(kernel, recwarn):
    filters.refuse(kernel.parent, kernel.version, 195, 0)
    job = kernel.start("j", devices="gpu0,gpu1")
    assert opens(job, kernel, "nvidia0", "nvidia2") == ["EPERM", "ok"]
    # Only v1 tells: a v2 filter cannot be asked what it would answer.
    said = [str(w.message) for w in recwarn if issubclass(w.category, cgdev.CgdevWarning)]
    assert ["denies c 195:0" in text for text in said] == [True] * (kernel.version == 1)


@pytest.mark.slow
@only_v1
def test_a_parents_denial_of_whole_majors_or_of_mknod_is_kept(kernel):
    kernel.machine.node("other", 63, 0)
    kernel.machine.node("fuse", 10, 229)
    for rule in ("c 63:* rwm", "c *:* m", "b 7:0 w"):
        (kernel.parent / "devices.deny").write_text(rule)
    job = kernel.start("j", devices="gpu1")
    assert opens(job, kernel, "other", "fuse", "nvidia0") == ["EPERM", "ok", "ok"]
    assert job.ask("mknod", kernel.directory / "new", "c", 10, 229) == "EPERM"


@pytest.mark.slow
@only_v2
def test_an_ancestors_override_filter_is_not_hidden(kernel):
    filters.refuse(kernel.parent, 2, 195, 0, bpf.ALLOW_OVERRIDE)
    kernel.parent = kernel.parent / "between"
    kernel.parent.mkdir()
    job = kernel.start("j", devices="gpu0,gpu1")
    kernel.node.grant("j", devices="gpu0,gpu1")
    assert opens(job, kernel, "nvidia0", "nvidia2", "nvidia1") == ["EPERM", "ok", "EPERM"]
    assert filters.names(job.job.cgroup) == ["cgdev", "foreign"]


@only_v2
def test_below_a_filter_with_no_flag_the_job_is_refused(kernel):
    filters.refuse(kernel.parent, 2, 195, 0, flags=0)
    assert "with no flag" in kernel.cgdev("grant", "j", "--gpus=1", status=69).stderr
    assert (scratch.children(kernel.parent), kernel.node.jobs()) == ([], [])


@pytest.mark.slow
def test_a_job_is_made_below_the_cgroup_that_its_process_is_in(kernel):
    if kernel.version == 2 and scratch.own_cgroup(1):
        # A hybrid host uses v1, so hide that from one command.
        hide = 'umount "$(findmnt -nt cgroup -O devices -o TARGET)" && exec "$@"'
        prefix = ["unshare", "--mount", "sh", "-c", hide, "-"]
    else:
        prefix = []
    homes = [kernel.parent / "one", kernel.parent / "other"]
    kernel.parent = None
    assert kernel.json("grant", "j", "--device=gpu1")["cgroup"] is None
    for home in homes:
        task = kernel.prober()
        home.mkdir()
        (home / "cgroup.procs").write_text(str(task.pid))
        for _ in range(2):
            subprocess.run([*prefix, *kernel.command("join", "j", "--pid", task.pid)], check=True)
        (made,) = scratch.children(home)
        assert (scratch.members(made), scratch.children(made)) == ([task.pid], [])
        assert opens(task, kernel, "nvidia0", "nvidia1") == ["ok", "EPERM"]
    kernel.cgdev("release", "j")
    assert [scratch.children(home) for home in homes] == [[], []]


def test_a_process_cannot_be_moved_from_one_job_to_another(kernel):
    task = kernel.start("a")
    with pytest.raises(cgdev.BadInputError, match="is in job a"):
        kernel.node.grant("b", gpus=1, pid=task.pid)
    assert ([job.id for job in kernel.node.jobs()], task.opens(kernel.machine)) == (["a"], set())


def test_a_schedulers_cgroup_is_narrowed_and_never_emptied(kernel):
    theirs, task = kernel.parent / "theirs", kernel.prober()
    (theirs / "step").mkdir(parents=True)
    filters.refuse(theirs, kernel.version, 195, 0)
    (theirs / "step/cgroup.procs").write_text(str(task.pid))
    kernel.parent = None
    kernel.node.grant("j", devices="gpu0,gpu1")
    confine.confine(Context(**kernel.keywords), "j", str(theirs))
    assert task.opens(kernel.machine) == {"nvidia2", "nvidiactl", "nvidia-uvm"}
    with pytest.raises(cgdev.BusyError, match=f"pid {task.pid} has not exited"):
        kernel.node.release("j")
    assert (task.access("/dev/null"), kernel.devices()["gpu0"].state) == ("ok", "busy")
    task.end()
    assert (kernel.devices()["gpu0"].state, (theirs / "step").exists()) == ("free", True)


def reapply_under_fire(kernel, rounds):
    """Swap between the two policies while a process of the job asks without pause."""
    dev = kernel.machine.root / "dev"
    command = [sys.executable, "-I", "-S", "-c", HAMMER, dev / "nvidia0", dev / "nvidia1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as hammer:
        hammer.stdout.readline()
        job = kernel.node.grant("j", devices="gpu1", pid=hammer.pid)
        if kernel.version == 2:
            filters.refuse(job.cgroup, 2, 63, 0)
        os.write(hammer.stdin.fileno(), b"\n")
        hammer.stdout.readline()
        for number in range(rounds):
            kernel.configure('policy = "strict"' * (number % 2))
            kernel.node.grant("j", devices="gpu1")
        asked, wrong = map(int, hammer.communicate(b"\n")[0].split())
    assert (asked > 0, wrong) == (True, 0)
    if kernel.version == 2:
        assert filters.names(job.cgroup) == ["cgdev", "foreign"]
    else:
        assert len(v1.read(job.cgroup)) < 20


@pytest.mark.slow
def test_two_hundred_updates_give_no_wrong_answer_and_leave_one_filter(kernel):
    reapply_under_fire(kernel, 200)


@pytest.mark.slow
@only_v2
def test_updates_work_where_the_kernel_has_no_replace(kernel, monkeypatch):
    real, tried = bpf.attach, []

    def as_before_linux_5_6(cgroup, filter_, flags=bpf.ALLOW_MULTI, replaced=0):
        tried.append(flags)
        # The real kernel then answers as an old one does, to a flag that it does not know.
        real(cgroup, filter_, flags | 1 << 30 if flags & bpf.REPLACE else flags, replaced)

    monkeypatch.setattr(bpf, "attach", as_before_linux_5_6)
    reapply_under_fire(kernel, 70)
    assert tried.count(bpf.ALLOW_MULTI | bpf.REPLACE) == 70


@only_v2
def test_a_small_memlock_limit_stops_no_job_and_is_not_passed_on_raised(kernel):
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    done = kernel.cgdev(
        *("run", "--gpus=1", "--", "sh", "-c", "ulimit -l"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, hard)),
    )
    assert done.stdout == "0\n"


@only_v2
def test_the_limit_is_raised_for_the_load_where_it_counts(cgroup, monkeypatch):
    real, limits = bpf._load, resource.getrlimit(resource.RLIMIT_MEMLOCK)

    def as_before_linux_5_11(code, name, log):
        assert log is None, "the log was asked for before any real failure"
        if resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] == 0:
            raise PermissionError(errno.EPERM, "Operation not permitted")
        return real(code, name, log)

    monkeypatch.setattr(bpf, "_load", as_before_linux_5_11)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, limits[1]))
    try:
        os.close(bpf.load(program.assemble(Whitelist([Rule.node(1, 3)])), "cgdev"))
        assert resource.getrlimit(resource.RLIMIT_MEMLOCK) == (0, limits[1])
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)


@only_v2
def test_a_refused_program_comes_with_the_verifiers_words(cgroup):
    with pytest.raises(OSError, match="the verifier says"):
        bpf.load(program.assemble(Whitelist([]))[:-8], "cgdev")
