"""The guest as a node: its virtio GPUs, whose nodes really open, and three users."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cgdev
from support import guest

ALICE, BOB, MONITOR, SERVICE = 2001, 2002, 2003, 999
USERS = {"alice": ALICE, "bob": BOB, "monitor": MONITOR}
CONFIG = """
service_users = ["monitor"]
[family.virtio]
kind = "gpu"
pci = ["1af4:1050"]
nodes = ["drm/renderD*", "drm/card*"]
variable = "VIRTIO_VISIBLE_DEVICES"
libraries = ["/opt/virtio/lib"]
"""
GPUS = [f"/dev/dri/renderD{128 + number}" for number in range(3)]


@pytest.fixture(scope="session")
def machine():
    guest.version_inside()
    if not Path("/etc/cgdev").exists():
        subprocess.run(["modprobe", "virtio_gpu"], check=True)
        for path in Path("/dev/dri").iterdir():
            path.chmod(0o666)
        Path("/opt/virtio/lib").mkdir(parents=True)
        Path("/opt/virtio/lib/libvirtio.so").write_text("driver\n")
        Path("/etc/cgdev").mkdir()
        Path("/etc/cgdev/cgdev.toml").write_text(CONFIG)
        Path("/usr/local/bin/cgdev").unlink(missing_ok=True)
        Path("/usr/local/bin/cgdev").symlink_to(Path(sys.executable).with_name("cgdev"))
        # The users run cgdev too, wherever it and its Python are.
        for program in (cgdev.__file__, sys.executable, os.path.realpath(sys.executable)):
            for directory in Path(program).parents:
                directory.chmod(directory.stat().st_mode | 0o005)
        with open("/etc/passwd", "a") as passwd:
            passwd.writelines(f"{n}:*:{uid}:{uid}::/tmp:/bin/sh\n" for n, uid in USERS.items())
        Path("/etc/subuid").write_text("alice:3000000000:65536\nbob:100000:65536\n")


@pytest.fixture
def node(machine):
    node = cgdev.Node()
    yield node
    node.guard(False)
    for job in node.jobs():
        job.release()
    shutil.rmtree("/var/lib/cgdev", ignore_errors=True)
