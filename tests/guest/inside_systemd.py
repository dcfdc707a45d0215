"""The shipped unit, under a real systemd that is pid 1 of a namespace."""

import shutil
import subprocess
import sys
from pathlib import Path

import cgdev
from support import guest, scratch

UNITS = Path("/run/systemd/system")
# Real boots have these; here they would only cost minutes of emulation.
EMPTIED = ("sysinit.target", "basic.target")
SCHEDULER = """
[Service]
Type=oneshot
ExecStart=/bin/cp /var/lib/cgdev/inventory.json /run/seen-by-slurmd
ExecStopPost=/bin/touch /run/slurmd-ended
"""


def test_prepare_has_recorded_the_inventory_when_the_scheduler_starts():
    guest.version_inside()
    subprocess.run(["modprobe", "virtio_gpu"], check=True)
    Path("/etc/cgdev").mkdir(exist_ok=True)
    Path("/etc/cgdev/cgdev.toml").write_text('[family.v]\npci = ["1af4:1050"]\nnodes = ["drm/*"]')
    shutil.rmtree("/var/lib/cgdev", ignore_errors=True)
    Path("/usr/local/bin/cgdev").unlink(missing_ok=True)
    Path("/usr/local/bin/cgdev").symlink_to(Path(sys.executable).with_name("cgdev"))
    UNITS.mkdir(parents=True)
    shutil.copy(Path(cgdev.__file__).parent / "data/cgdev-prepare.service", UNITS)
    (UNITS / "slurmd.service").write_text(SCHEDULER)
    for name in EMPTIED:
        (UNITS / name).write_text("[Unit]\nDefaultDependencies=no\n")
    (UNITS / "multi-user.target").write_text("[Unit]\nWants=slurmd.service cgdev-prepare.service\n")
    variables = ["container=test", f"SYSTEMD_UNIT_PATH={UNITS}", "SYSTEMD_GENERATOR_PATH=/dev/null"]
    boot = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "env", *variables]
    with subprocess.Popen([*boot, "/lib/systemd/systemd", "--unit=multi-user.target"]) as systemd:
        try:
            scratch.wait_until(Path("/run/slurmd-ended").exists, 120)
        finally:
            systemd.kill()
    assert '"name": "v1"' in Path("/run/seen-by-slurmd").read_text()
