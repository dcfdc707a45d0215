"""Scratch cgroups: children of the one that the tests run in, which is itself never written."""

import contextlib
import os
import signal
import time
import uuid
from pathlib import Path

import pytest


def own_cgroup(version, controller="devices"):
    """This process's cgroup in one hierarchy, found without the code under test."""
    for line in Path("/proc/mounts").read_text().splitlines():
        _, point, kind, options, *_ = line.split()
        if kind == "cgroup2" if version == 2 else kind == "cgroup" and controller in options:
            return Path(point + cgroup_name(os.getpid(), version, controller))
    return None


def cgroup_name(pid, version, controller="devices"):
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        number, controllers, name = line.split(":", 2)
        if number == "0" if version == 2 else controller in controllers.split(","):
            return name
    return None


def children(cgroup):
    return sorted(path for path in Path(cgroup).iterdir() if path.is_dir())


def members(cgroup):
    return [int(pid) for pid in Path(cgroup, "cgroup.procs").read_text().split()]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


@contextlib.contextmanager
def scratch_cgroup(version, controller="devices"):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    parent = own_cgroup(version, controller)
    if parent is None:
        pytest.skip(f"this machine has no cgroup v{version} hierarchy for {controller}")
    path = parent / f"cgdev-test-{uuid.uuid4().hex[:12]}"
    try:
        path.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup below {parent}: {error.strerror}")
    try:
        yield path
    finally:
        wait_until(lambda: _clear(path))


def _clear(cgroup):
    try:
        for child in children(cgroup):
            _clear(child)
        for pid in members(cgroup):
            assert pid not in (0, os.getpid())
            os.kill(pid, signal.SIGKILL)
        cgroup.rmdir()
    except OSError:
        return not cgroup.exists()
    return True


@contextlib.contextmanager
def as_user(uid):
    """Act as another user for a while. The code is imported first: they may not reach it."""
    import pkgutil

    import cgdev

    for module in pkgutil.walk_packages(cgdev.__path__, "cgdev."):
        if not module.name.endswith(("__main__", "_build")):
            __import__(module.name)
    # sudo also gives root its own group as a supplementary one.
    groups = os.getgroups()
    os.setgroups([group for group in groups if group != 0])
    os.setegid(uid)
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(groups)
