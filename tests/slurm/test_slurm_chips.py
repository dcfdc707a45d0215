"""Slurm hands out each chip of a card alone, though the first one's id is the card's address."""

from slurm_node import NPUS, SlurmNode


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
