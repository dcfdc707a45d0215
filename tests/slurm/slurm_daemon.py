"""Calls the hook below a process named slurmd, whose `-G` is that of the real slurmd."""

import shlex
import shutil
import subprocess
import zlib
from pathlib import Path

from support import debian, slurm_release
from support.bench import run
from support.tools import need, need_compiler

# The real slurmd sees the stand-in machine's /dev, and nothing of this one's cgroups or network.
NAMESPACE = """#!/bin/sh
echo "$*" >> {etc}/slurmd-asked
exec unshare --mount --net bash -e {etc}/slurmd.inside "$@"
"""
INSIDE = """
for place in /sys/fs/cgroup /dev /run; do mount -t tmpfs none $place; done
cp -a {dev}/. /dev; mknod -m 666 /dev/null c 1 3; mknod /dev/urandom c 1 9
{mounts}
PATH=/usr/sbin:$PATH exec -a "$NAME" slurmd "$@"
"""
SOURCE = Path(__file__).with_name("slurmd.c")


class Daemon:
    def __init__(self, slurm, suite=slurm_release.CHOSEN):
        need_compiler("stdio.h")
        need("leave to make namespaces", "unshare", "--mount", "--net", "true")
        self.slurm, self.process, etc = slurm, None, slurm.etc
        self.real, self.program = etc / "slurmd.real", etc / "slurmd"
        self.real.write_text(NAMESPACE.format(etc=etc))
        self.real.chmod(0o755)
        dev, mounts = slurm.bench.machine.root / "dev", slurm_release.mounts(suite)
        self.inside = etc / "slurmd.inside"
        self.inside.write_text(INSIDE.format(dev=dev, mounts=mounts))
        built = debian.cached(
            f"slurmd-{zlib.crc32(SOURCE.read_bytes()):x}",
            lambda directory, _: run(["cc", "-o", directory / "slurmd", SOURCE]),
        )
        self.program.unlink(missing_ok=True)
        shutil.copy(built / "slurmd", self.program)

    def start(self, *words, node="n1", plugin=True):
        """Returns what the plugin's call at the start said."""
        self.stop()
        self.slurm.needs_restart = False
        self.process = subprocess.Popen(
            [self.program, *(["-N", node] if node else []), *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self.slurm.env(),
        )
        return self.hook("start") if plugin else ""

    def hook(self, *words, status=0, **env):
        """Returns what it said."""
        variables = (f"{k}={v}" for k, v in self.slurm.env(**env).items())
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

    def questions(self):
        """The arguments of each `slurmd -G` so far."""
        asked = self.slurm.etc / "slurmd-asked"
        lines = asked.read_text().splitlines() if asked.exists() else []
        return [line.split() for line in lines if line.startswith("-G")]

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
