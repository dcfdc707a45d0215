"""Calls the hook below a process named slurmd, whose `-G` is that of the real slurmd."""

import shlex
import shutil
import subprocess
from pathlib import Path

from support.bench import run
from support.tools import need, need_compiler

# slurmd sets up its cgroups even for -G, so it sees none of this machine's.
REAL = """#!/bin/sh
echo "$*" >> {etc}/slurmd-asked
exec unshare --mount --net bash -ec '
    mount -t tmpfs none /sys/fs/cgroup; mount -t tmpfs none /dev; cp -a {dev}/. /dev
    mknod -m 666 /dev/null c 1 3; mknod /dev/urandom c 1 9; exec -a "$NAME" {slurmd} "$@"' - "$@"
"""
SLURM_CONF = """ClusterName=rig
SlurmctldHost=localhost
SelectType=select/cons_tres
SlurmdParameters=config_overrides
TaskPlugin=task/cgroup
SlurmdDebug=error
GresTypes=gpu,shard,npu,tmp
"""


class Daemon:
    def __init__(self, slurm):
        need_compiler("stdio.h")
        need("slurmd", "slurmd", "-V")
        need("leave to make namespaces", "unshare", "--mount", "--net", "true")
        self.slurm, self.process = slurm, None
        self.real, self.program = slurm.etc / "real-slurmd", slurm.etc / "slurmd"
        dev = slurm.bench.machine.root / "dev"
        self.real.write_text(REAL.format(etc=slurm.etc, dev=dev, slurmd=shutil.which("slurmd")))
        self.real.chmod(0o755)
        source = Path(__file__).with_name("slurmd.c")
        run(["cc", f'-DREAL="{self.real}"', "-o", self.program, source])
        slurm.write("cgroup.conf", "CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n")

    def configure(self, counts, gres, detected=()):
        """`detected` has a type and a file for each GPU, in the order of the vendor's library."""
        line = f"NodeName=n1 CPUs=1 Gres={counts}\n" if counts else ""
        self.slurm.write("slurm.conf", f"{SLURM_CONF}{line}NodeName=other\n")
        self.slurm.write("gres.conf", gres)
        if detected:
            self.slurm.write("fake_gpus.conf", fake_gpus(detected))

    def start(self, *words, plugin=True):
        self.stop()
        self.process = subprocess.Popen(
            [self.program, "-N", "n1", *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.plugin = {"CGDEV_PLUGIN": "2"} if plugin else {}
        return self.hook("start") if plugin else ""

    def hook(self, *words, status=0, **env):
        """Returns what it said."""
        variables = (f"{k}={v}" for k, v in self.slurm.env(**self.plugin, **env).items())
        command = ["env", *variables, *self.slurm.bench.command("hook", "slurm", *words)]
        said = self.slurm.etc / "said"
        print(f"{shlex.join(command)} < /dev/null > {said} 2>&1", file=self.process.stdin)
        self.process.stdin.flush()
        assert int(self.process.stdout.readline()) == status, said.read_text()
        return said.read_text()

    def given(self, index):
        """What a job with this GPU leases."""
        self.hook("prolog", SLURM_JOB_GPUS=index)
        (name,) = self.slurm.leases()["7"]
        return name

    def times_asked(self):
        return len((self.slurm.etc / "slurmd-asked").read_text().splitlines())

    def stop(self):
        if self.process:
            self.process.communicate()
            self.process = None


def fake_gpus(detected):
    """A library tells Slurm a GPU's index by the place of the -1 among its links."""
    lines = []
    for index, (kind, file) in enumerate(detected):
        links = ",".join("-1" if other == index else "0" for other in range(len(detected)))
        lines.append(f"{kind}|1|0|{links}|{file}\n")
    return "".join(lines)
