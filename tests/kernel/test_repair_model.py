"""Seeded runs of grants, releases, repairs and changing hardware. The kernel is the oracle.

The model knows which card each job was given, and which numbers each card has now. `check` must
find a fault whenever a job can open another card, and one repair must leave each job its own.
"""

import contextlib
import os
import random
import re
import shutil
import stat

import pytest

import cgdev
from support import families
from support.marks import IS_FULL

pytestmark = pytest.mark.filterwarnings("ignore::cgdev.CgdevWarning")
NPUS = ["0000:c1:00.0", "0000:c2:00.0"]
# Dynamic majors, which pass from one driver to another.
MAJORS = [60, 61, 62, 63]


class World:
    def __init__(self, bench, seed):
        self.bench, self.rng, self.jobs = bench, random.Random(seed), {}
        self.machine = bench.empty_machine()
        self.machine.ascend_npus(NPUS)
        self.gpus = [f"GPU-{letter}" for letter in "abcd"]
        self.buses = dict(zip(self.gpus, ("10", "20", "30", "40")))
        self.minors = dict(zip(self.gpus, range(4)))
        self.uvm, self.davinci = MAJORS[:2]
        self.trouble = {}
        self.write()

    def write(self):
        machine, root = self.machine, self.machine.root
        on_bus = sorted(
            (g for g in self.gpus if self.trouble.get(g) != "gone"), key=self.minors.get
        )
        for address in [path.name for path in root.glob("sys/bus/pci/devices/*:?0:00.0")]:
            families.unplug(machine, address)
        shutil.rmtree(root / "proc/driver", ignore_errors=True)
        for gpu in on_bus:
            address = f"0000:{self.buses[gpu]}:00.0"
            machine.nvidia_gpu(address, self.minors[gpu])
            file = root / f"proc/driver/nvidia/gpus/{address}/information"
            file.write_text(re.sub(r"GPU-\S+", gpu, file.read_text()))
            if self.trouble.get(gpu) == "no driver":
                shutil.rmtree(file.parent)
            elif self.trouble.get(gpu) == "dead":
                families.fall_off_the_bus(machine, address)
        drivers = {195: "nvidia", self.uvm: "nvidia-uvm", self.davinci: "devdrv-cdev"}
        rows = "".join(f"{major} {name}\n" for major, name in drivers.items())
        machine.write("proc/devices", f"Character devices:\n{rows}")
        files = {"nvidia-uvm": (self.uvm, 0), **{f"davinci{n}": (self.davinci, n) for n in (0, 1)}}
        for name, numbers in files.items():
            (root / "dev" / name).unlink(missing_ok=True)
            os.mknod(root / "dev" / name, stat.S_IFCHR | 0o666, os.makedev(*numbers))

    def files(self):
        """The file of each card that its driver has now."""
        bound = [gpu for gpu in self.gpus if self.trouble.get(gpu) in (None, "dead")]
        gpus = {gpu: f"nvidia{self.minors[gpu]}" for gpu in bound}
        return {**gpus, **{npu: f"davinci{n}" for n, npu in enumerate(NPUS)}}

    def reload_gpus(self):
        self.minors = dict(zip(self.gpus, self.rng.sample(range(4), 4)))
        self.uvm = self.rng.choice([major for major in MAJORS if major != self.davinci])

    def reload_npus(self):
        self.davinci = self.rng.choice([major for major in MAJORS if major != self.uvm])

    def rescan(self):
        self.buses = dict(zip(self.gpus, self.rng.sample(["10", "20", "30", "40", "50"], 4)))

    def break_one(self):
        self.trouble[self.rng.choice(self.gpus)] = self.rng.choice(["gone", "no driver", "dead"])

    def replace_one(self):
        old, new = self.rng.choice(self.gpus), f"GPU-{self.rng.getrandbits(32):x}"
        self.gpus[self.gpus.index(old)] = new
        self.buses[new], self.minors[new] = self.buses[old], self.minors[old]
        self.trouble.pop(old, None)

    def accept(self):
        with contextlib.suppress(cgdev.NodeFaultError):  # A job has a card that is gone.
            self.bench.node.check(accept=True)

    def mend(self):
        self.trouble.clear()

    def grant(self):
        name = f"j{self.rng.getrandbits(20)}"
        request = {"gpus": self.rng.randint(0, 2), "npus": self.rng.randint(0, 1)}
        try:
            process = self.bench.start(name, **request)
        except (cgdev.BusyError, cgdev.NodeFaultError):
            return
        cards = {device.uuid or device.pci for device in process.job.devices}
        assert not any(cards & held for _, held in self.jobs.values())
        assert not cards & self.trouble.keys()
        self.jobs[name] = process, cards
        assert self.opened(name) == cards

    def release(self):
        if self.jobs:
            self.bench.node.release(name := self.rng.choice(sorted(self.jobs)))
            del self.jobs[name]

    def opened(self, job):
        names = self.jobs[job][0].opens(self.machine)
        return {card for card, file in self.files().items() if file in names}

    def check(self):
        findings = self.bench.node.check()
        for job, (_, cards) in self.jobs.items():
            mine = [finding.severity for finding in findings if finding.job == job]
            assert "fault" in mine or self.opened(job) <= cards, findings
            assert mine or self.opened(job) == cards, findings

    def repair(self):
        findings = self.bench.node.check(repair=True)
        assert not [finding for finding in findings if finding.cause.startswith("filter-")]
        for job, (process, cards) in self.jobs.items():
            assert self.opened(job) == cards & self.files().keys(), findings
            if cards & set(self.gpus):
                assert "nvidia-uvm" in process.opens(self.machine)
            is_named = any(f.job == job and f.severity != "ok" for f in findings)
            assert is_named == bool(cards - {*self.gpus, *NPUS} or cards & self.trouble.keys()), (
                findings
            )
        again = self.bench.node.check(repair=True)
        assert [finding for finding in again if finding.cause == "repaired"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed",
    [
        0,
        *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 40 if IS_FULL else 4)),
    ],
)
def test_check_never_misses_a_job_and_one_repair_is_enough(kernel, seed):
    world = World(kernel, seed)
    kernel.node.prepare()
    changes = [world.reload_gpus, world.reload_npus, world.rescan, world.break_one, world.mend]
    changes += [world.replace_one]
    for _ in range(40):
        step = world.rng.choice(
            [*changes, *[world.grant] * 3, world.release, world.accept, *[world.repair] * 2]
        )
        step()
        if step in changes:
            world.write()
        world.check()
    world.repair()
