"""The Debian package, with the system's own Python, installed and removed under a running job."""

import os
from pathlib import Path

from virtio_node import ALICE, GPUS, machine, node  # noqa: F401

from support import guest
from support.bench import run

# ruff: noqa: F811
CGDEV = "/usr/bin/cgdev"


def test_install_upgrade_and_removal_disturb_no_job(node, bench):
    package, dpkg = os.environ["CGDEV_DEB"], guest.dpkg(bench.directory)
    task, login = bench.prober(), bench.prober()
    node.grant("7", devices="virtio1", user="alice", pid=task.pid)
    for process in (task, login):
        process.ask("become", ALICE)

    for _ in ("install", "upgrade"):
        run([*dpkg, "--install", package], timeout=900)
        assert [task.access(path) for path in GPUS] == ["EPERM", "ok", "EPERM"]
    assert run([CGDEV, "check"]).stdout.startswith("ok: 3 GPUs; ")
    assert "EPERM" in run([CGDEV, "demo"], cwd="/").stdout
    assert "/usr/bin/python3 -I" in run([CGDEV, "setup", "torque"]).stdout
    assert "cgdev_jobs 1.0" in run([CGDEV, "metrics"]).stdout
    for path in ("man/man8/cgdev.8.gz", "bash-completion/completions/cgdev", "cgdev/cgdev.nhc"):
        assert Path("/usr/share", path).stat().st_size
    nhc = "log() { echo $*; }; . /usr/share/cgdev/cgdev.nhc; check_cgdev"
    assert "ok: 3 GPUs" in run(["bash", "-c", nhc], env={"PATH": "/sbin:/bin"}).stdout
    wanted = Path("/etc/systemd/system/multi-user.target.wants/cgdev-prepare.service")
    assert wanted.is_symlink()

    node.guard(True)
    assert login.access(GPUS[0]) == "EPERM"
    run([*dpkg, "--remove", "cgdev"], timeout=900)
    assert (os.path.exists(CGDEV), wanted.is_symlink(), login.access(GPUS[0])) == (
        False,
        False,
        "ok",
    )
    assert [task.access(path) for path in GPUS] == ["EPERM", "ok", "EPERM"]
