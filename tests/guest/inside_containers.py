"""Debian's runc and podman, on the guest's virtio GPUs, whose nodes really open."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from virtio_node import GPUS, machine, node  # noqa: F401

from cgdev.cli import main
from support import guest

# ruff: noqa: F811
FOREIGN = os.makedev(226, 129)
PROBE = f"""
try() {{ if reason=$( (eval "$2") 2>&1); then echo "$1 ok"; else echo "$1 ${{reason##*: }}"; fi; }}
try own ': <>{GPUS[0]}'
try absent ': <{GPUS[1]}'
try mknod 'mknod /dev/foreign c {os.major(FOREIGN)} {os.minor(FOREIGN)}'
try foreign ': </dev/foreign'
try read 'cat /opt/virtio/lib/libvirtio.so'
try write ': >>/opt/virtio/lib/libvirtio.so'
echo "$LD_LIBRARY_PATH $VIRTIO_VISIBLE_DEVICES"
"""
ANSWERS = [
    "own ok",
    "absent no such file",
    "mknod ok",
    "foreign Operation not permitted",
    "read ok",
    "write Read-only file system",
]


@pytest.fixture
def rootfs(open_path):
    guest.version_inside()
    (open_path / "rootfs/bin").mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), open_path / "rootfs/bin/sh")
    return open_path / "rootfs"


def output(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_runc_starts_a_container_with_the_lease_and_nothing_else(node, rootfs):
    bundle = rootfs.parent
    output("runc", "spec", "--bundle", bundle)
    spec = json.loads((bundle / "config.json").read_text())
    spec["process"].update(terminal=False, args=["sh", "-c", PROBE])
    spec["process"]["env"].append("LD_LIBRARY_PATH=/app/lib")
    for names in spec["process"]["capabilities"].values():
        names.append("CAP_MKNOD")
    spec["root"]["readonly"] = False
    (bundle / "config.json").write_text(json.dumps(spec))

    # The container is outside both jobs' cgroups, so only the bundle's own rules confine it.
    node.grant("other", devices="virtio1")
    for job in ("first", "next"):
        node.grant(job, devices="virtio0")
        assert main(["oci", job, "--bundle", str(bundle)]) == 0
        shown = output("runc", "run", "--bundle", bundle, job)
        assert shown == [*ANSWERS, "/opt/virtio/lib:/app/lib 0"]
        node.release(job)


def test_podman_runs_a_device_of_the_exported_spec_by_its_name(node, rootfs):
    assert main(["export", "cdi", "--output", "/etc/cdi"]) == 0
    spec = json.loads(Path("/etc/cdi/cgdev-family.virtio.json").read_text())
    assert spec["cdiVersion"] == "0.3.0"
    podman = "podman --runtime=runc --cgroup-manager=cgroupfs --events-backend=none"
    podman += " --storage-driver=vfs run --network=none --cap-add=MKNOD --ulimit=host"
    options = ["--device=cgdev.local/virtio=virtio0", "--env=LD_LIBRARY_PATH=/app/lib"]
    shown = output(*podman.split(), *options, "--rootfs", rootfs, "sh", "-c", PROBE)
    assert shown == [*ANSWERS, "/app/lib "]
