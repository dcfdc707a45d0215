"""Calls the hook as slurmd and the plugin do, with a stand-in for the controller."""

import os
import re
import shlex
from itertools import dropwhile, takewhile

from slurm_daemon import Daemon, fake_gpus

from cgdev.context import Context
from cgdev.schedulers.slurm import slurmd
from cgdev.schedulers.slurm.conf import Conf
from cgdev.schedulers.slurm.gres import NodeGres
from cgdev.state.ledger import Ledger
from support.bench import run
from support.scontrol import Scontrol

GPUS = "Name=gpu File=/dev/nvidia[0-3]\n"
NPUS = "Name=npu File=/dev/davinci[0-3]\n"
# The sample machine's GPUs, as NVML finds them.
NVML = [("nvidia_h100_80gb_hbm3", f"/dev/nvidia{minor}") for minor in (2, 0, 3, 1)]
CLUSTER = """ClusterName=rig
SlurmctldHost=localhost
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SlurmdDebug=error
AuthType=auth/none
"""


class SlurmNode:
    """On the sample machine, /dev/nvidia0 to 3 are gpu1, gpu3, gpu0 and gpu2."""

    def __init__(self, bench):
        self.bench = bench
        self.etc = bench.directory / "slurm"
        self.etc.mkdir()
        self.asked = self.etc / "asked"
        self.job_gres = self.etc / "job-gres"
        self.scontrol = Scontrol(self.etc / "bin")
        self.write("cgroup.conf", "ConstrainDevices=yes\n")
        self.configure("gpu:4", GPUS)
        self.controller("exit 1")

    def write(self, name, text):
        (self.etc / name).write_bytes(text.encode())

    def configure(self, counts, gres, settings="TaskPlugin=task/affinity,task/cgroup", detected=()):
        """With no `counts` the node has no line, as a dynamic one has none.

        `detected` has a type and a file for each GPU, in the order of the vendor's library.
        """
        names = dict.fromkeys(["gpu", "shard", *re.findall(r"(?:^|,)(\w+)", counts or "")])
        node = f"NodeName=n[1-2] CPUs=1 Gres={counts}" if counts else "NodeName=other"
        self.write("slurm.conf", f"{CLUSTER}{settings}\nGresTypes={','.join(names)}\n{node}\n")
        self.write("gres.conf", gres)
        if detected:
            self.write("fake_gpus.conf", fake_gpus(detected))
        self.needs_restart = True

    def restart(self):
        """Have the real slurmd tell the order of its GRES, before the first call after `configure`.

        A test of what happens without that answer sets `needs_restart` to False.
        """
        if self.needs_restart:
            daemon = Daemon(self)
            try:
                assert daemon.start() == ""
            finally:
                daemon.stop()
            assert slurmd.saved_order(self.context, "n1")

    def controller(self, commands, name="job-gres"):
        self.write(name, f'#!/bin/sh\necho "$*" >> {self.asked}\n{commands}\n')
        (self.etc / name).chmod(0o755)

    def allocate(self, *details, nodes="n1"):
        self.controller(f"printf '%s\\0' {shlex.join([nodes, *details])}")

    @property
    def context(self):
        return Context(**self.bench.keywords)

    def gres(self, node="n1", release=(26, 5, 3), told=False):
        conf = Conf(str(self.etc / "slurm.conf"), node)
        order = slurmd.saved_order(self.context, node) if told else None
        assert order or not told
        return NodeGres(conf, self.context.scan(), order, lambda: release)

    def order(self, name="gpu", **settings):
        gres = self.gres(**settings)
        return ["+".join(device.name for device in gres.at(slot)) for slot in gres.slots(name)]

    def env(self, job=7, node="n1", **more):
        return {
            "PATH": f"{self.etc}:{self.scontrol.directory}:{os.environ['PATH']}",
            "SLURM_CONF": str(self.etc / "slurm.conf"),
            "SLURMD_NODENAME": node,
            "SLURM_JOB_ID": str(job),
            "SLURM_JOB_UID": "65534",
            **more,
        }

    def hook(self, *words, status=0, **env):
        self.restart()
        return self.bench.cgdev("hook", "slurm", *words, status=status, env=self.env(**env))

    def prolog(self, job, gpus="", *, plugin=True, **settings):
        words = [self.job_gres] if plugin else []
        return self.hook("prolog", *words, job=job, SLURM_JOB_GPUS=gpus, **settings)

    def epilog(self, job, **settings):
        return self.hook("epilog", job=job, **settings)

    def step(self, job, stepd, kind="batch", rdma=False, **settings):
        words = "step", self.job_gres, job, 65534, kind, stepd.pid, +rdma
        return self.hook(*words, **settings)

    def stepd(self, path):
        """A process in a cgroup such as Slurm makes, below the test's scratch cgroup."""
        cgroup = self.bench.parent / path
        cgroup.mkdir(parents=True, exist_ok=True)
        process = self.bench.prober()
        (cgroup / "cgroup.procs").write_text(str(process.pid))
        return process

    def vanish(self, job, extern):
        """End a job as Slurm does when it runs no epilog."""
        extern.end()
        parent = self.bench.parent
        # The second is the empty cgroup that --cgroup-parent has a grant make.
        for cgroup in (parent / f"job_{job}/step_extern", *parent.glob(f"cgdev-{job}-*")):
            cgroup.rmdir()

    def task(self, step, process, step_gpus, own_adapters="", asks=None):
        """The variables that the plugin would give a task, after the step's call.

        `asks` says whether the step's table must lack its answer, or must have it.
        """
        records = step.stdout.split("\0")[1:-1]
        (question,) = (record[1:] for record in records if record[0] == "!")
        answers = [process.access(r[1:], os.R_OK) for r in records if r[0] == "?"]
        verdicts = "".join("y" if answer == "ok" else "n" for answer in answers)
        report = f"{verdicts} {step_gpus} {own_adapters}"
        call = run(self.bench.command("hook", "slurm", "task", question), input=report)
        assert asks in (None, f"@{report}" not in records)
        if f"@{report}" in records:
            after = dropwhile(lambda r: r[0] == "@", records[records.index(f"@{report}") :])
            found = [record[1:] for record in takewhile(lambda r: r[0] == "&", after)]
            assert found == call.stdout.split("\0")[1:-1]
        return variables(call)

    def opens(self, process):
        names = process.opens(self.bench.machine)
        return {name for name in names if name[-1].isdigit() and "/" not in name}

    def leases(self):
        leases = Ledger(str(self.bench.state)).leases
        return {job: [device.name for device in lease.devices] for job, lease in leases.items()}


def variables(call):
    """An answer's records, with None for a variable that is to be unset."""
    records = [record for record in call.stdout.split("\0")[1:-1] if record[0] in "=+-"]
    pairs = (record[1:].partition("=") for record in records)
    return {name: value if equals else None for name, equals, value in pairs}
