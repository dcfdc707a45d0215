"""Slurm hands out the parts of a card: its chips, and its partitions."""

import pytest
from slurm_node import NPUS, SlurmNode

from support import families
from support.marks import only_v2


def test_each_chip_of_a_duo_goes_to_its_own_job(kernel):
    addresses = ["0000:01:00.0"] * 2 + ["0000:02:00.0"] * 2
    kernel.empty_machine().ascend_npus(addresses, "d500", subdevice=0x110)
    slurm = SlurmNode(kernel)
    slurm.configure("npu:4", NPUS)
    opened = []
    for job, given in enumerate(("npu:1(IDX:0)", "npu:1(IDX:1)", "npu:2(IDX:2-3)"), 1):
        slurm.allocate(given)
        slurm.prolog(job)
        stepd = slurm.stepd(f"job_{job}/step_batch")
        slurm.step(job, stepd)
        opened.append(slurm.opens(stepd))
    assert opened == [{"davinci0"}, {"davinci1"}, {"davinci2", "davinci3"}]
    assert slurm.leases() == {"1": ["npu0"], "2": ["npu1"], "3": ["npu2", "npu3"]}


@pytest.mark.slow
@only_v2
@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_split_card_that_is_slow_does_not_fail_the_prolog(slurm, is_recorded):
    machine = slurm.bench.machine
    families.mig(machine, 2, [(1, 0)])
    if is_recorded:
        slurm.bench.node.prepare()
    files = "/dev/nvidia2,/dev/nvidia-caps/nvidia-cap282,/dev/nvidia-caps/nvidia-cap283"
    slurm.configure("gpu:1", f"Name=gpu MultipleFiles={files}\n")
    with families.slow(machine.root / "proc/driver/nvidia/gpus/0000:18:00.0/information"):
        slurm.prolog(7, "0")
    assert slurm.bench.devices()["gpu0.1"].jobs == ("7",)
