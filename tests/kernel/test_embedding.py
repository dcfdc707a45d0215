"""A scheduler that owns its jobs' cgroups, and one that dies."""

import pytest

import cgdev
from cgdev.cgroups import mounts
from support import scratch
from support.marks import only_v2

SHARED = {"nvidiactl", "nvidia-uvm"}


@pytest.fixture
def node(kernel):
    """With no parent for cgroups, so that a grant makes none."""
    return cgdev.Node(**{**kernel.keywords, "cgroup_parent": None})


@pytest.fixture
def own(kernel):
    (kernel.parent / "own").mkdir()
    return kernel.parent / "own"


def task_in(kernel, cgroup):
    cgroup.mkdir(exist_ok=True)
    task = kernel.prober()
    (cgroup / "cgroup.procs").write_text(str(task.pid))
    return task


@pytest.mark.parametrize("way", ["library", "command"])
def test_tasks_that_come_later_are_confined_and_the_owner_removes_its_cgroup(
    kernel, node, own, way
):
    job = node.grant("j", devices="gpu1")
    job.confine(own) if way == "library" else kernel.cgdev("join", "j", "--cgroup", f"{own}/")
    assert (scratch.members(own), scratch.children(own)) == ([], [])
    assert scratch.children(kernel.parent) == [own]
    for cgroup in (own / "step", own):
        task = task_in(kernel, cgroup)
        assert task.opens(kernel.machine) == {"nvidia0", *SHARED}
        assert [finding.cause for finding in node.check()] == ["healthy"]
        task.end()
        cgroup.rmdir()
    job.release()
    assert node.jobs() == []


def test_a_release_kills_nothing_there_and_takes_the_devices_away(kernel, node, own):
    job = node.grant("j", devices="gpu1")
    job.confine(own)
    task = task_in(kernel, own)
    with pytest.raises(cgdev.BusyError, match=f"pid {task.pid} has not exited"):
        job.release()
    assert (job.state, job.devices[0].state) == ("ending", "busy")
    assert task.access("/dev/null") == "ok"
    task.end()
    assert node.jobs() == []
    latecomer = task_in(kernel, own)
    assert latecomer.opens(kernel.machine) == SHARED

    following = node.grant("k", devices="gpu0")
    if kernel.version == 1:
        with pytest.raises(cgdev.BadInputError, match="make a new cgroup"):
            following.confine(own)
    else:
        following.confine(own)
        assert latecomer.opens(kernel.machine) == {"nvidia2", *SHARED}


def test_a_directory_that_is_not_one_jobs_cgroup_is_refused(kernel, node, own, tmp_path):
    node.grant("other", devices="gpu0").confine(own)
    task, job = task_in(kernel, own / "step"), node.grant("j", devices="gpu1")
    for path, said in (
        (own, "holds job other"),
        (kernel.parent, "holds job other"),
        (own / "step", "is in job other"),
        (own / "absent", "there is no cgroup"),
        ("", "there is no cgroup"),
        (tmp_path, "has no devices controller"),
    ):
        with pytest.raises(cgdev.BadInputError, match=said):
            job.confine(path)
    assert task.opens(kernel.machine) == {"nvidia2", *SHARED}


@only_v2
def test_the_root_cgroup_is_refused(kernel, node, own, monkeypatch):
    """A scratch cgroup plays the root, so that a fault here cannot confine this machine."""
    hierarchy = mounts.containing(str(own))._replace(mount_point=str(own))
    monkeypatch.setattr(mounts, "mounted", lambda: [hierarchy])
    monkeypatch.setattr(mounts, "_known", {})
    with pytest.raises(cgdev.BadInputError, match="is the root cgroup"):
        node.grant("j").confine(own)


@pytest.mark.parametrize("way", ["library", "command"])
def test_a_lease_ends_once_its_keeper_is_killed_and_its_cgroups_are_empty(kernel, node, own, way):
    keeper = kernel.prober()
    before = scratch.cgroup_name(keeper.pid, kernel.version)
    if way == "library":
        node.grant("j", gpus=4, keeper=keeper.pid)
    else:
        kernel.cgdev("grant", "j", "--gpus=4", "--keeper", keeper.pid)
    node.job("j").confine(own)
    assert scratch.cgroup_name(keeper.pid, kernel.version) == before
    assert [job.id for job in node.jobs()] == ["j"]
    task = task_in(kernel, own)
    keeper.end()
    assert [job.id for job in node.jobs()] == ["j"]
    task.end()
    node.grant("next", gpus=4)
    assert ([job.id for job in node.jobs()], scratch.children(kernel.parent)) == (["next"], [own])


@only_v2
def test_a_keeper_outlasts_the_first_process_and_must_exist(kernel):
    first, keeper = kernel.prober(), kernel.prober()
    kernel.node.grant("j", pid=first.pid, keeper=keeper.pid)
    first.end()
    assert [job.id for job in kernel.node.jobs()] == ["j"]
    assert (
        "no running process" in kernel.cgdev("grant", "k", "--keeper", first.pid, status=65).stderr
    )


def test_a_cgroup_below_another_jobs_is_refused_also_after_that_job(kernel):
    node = cgdev.Node(**{**kernel.keywords, "cgroup_parent": None})
    (own := kernel.parent / "own").mkdir()
    first, second = node.grant("a", devices="gpu1"), node.grant("b", devices="gpu0")
    first.confine(own)
    below = cgdev.Node(**{**kernel.keywords, "cgroup_parent": own})
    with pytest.raises(cgdev.BadInputError, match="is in job a"):
        below.grant("c", devices="gpu2", pid=kernel.prober().pid)
    first.release()
    (own / "b").mkdir()
    with pytest.raises(cgdev.BadInputError, match="has served another job"):
        second.confine(own / "b")
