"""The real slurmd's GRES against the node's devices: in `check`, and at a job's start."""

import pytest
from slurm_daemon import Daemon
from slurm_node import GPUS, NPUS

from cgdev.schedulers.installation import signature
from support import families
from support.marks import only_v2

pytestmark = only_v2


@pytest.fixture
def findings(slurm):
    """A function that starts slurmd with these GPUs, and returns what `check` says of its GRES."""
    slurm.write("cgdev.so", f"{signature('slurm_hooks')} --state-dir={slurm.bench.state}")
    slurm.write("plugstack.conf", f"required {slurm.etc}/cgdev.so")
    daemon = Daemon(slurm)

    def after(count, gres):
        slurm.configure(f"gpu:{count},npu:4", f"{gres}\n{NPUS}")
        assert daemon.start() == ""
        return [str(finding) for finding in slurm.bench.node.check() if finding.cause == "gres"]

    yield after
    daemon.stop()


def add_console(machine):
    """A BMC's chip has a card file, and no render node."""
    chip = machine.pci("0000:05:00.0", "1a03:2000", 0x0300, driver="ast")
    machine.write(chip / "drm/card0/dev", "226:0")
    machine.node("dri/card0", 226, 0)


def test_a_gpu_that_gres_conf_leaves_out_is_named_unless_it_is_out_of_service(slurm, findings):
    assert findings(4, GPUS) == []
    three = "Name=gpu File=/dev/nvidia[1-3]"
    (finding,) = findings(3, three)
    assert finding.startswith("warning: Slurm's GRES leave out gpu1, which no job can")
    slurm.bench.configure('exclude = ["gpu1"]')
    assert findings(3, three) == []
    slurm.bench.configure("")
    slurm.bench.node.offline("gpu1", reason="fan")
    assert findings(3, three) == []


def test_a_split_card_is_left_out_only_in_the_instances_that_are_not_listed(slurm, findings):
    families.mig(slurm.bench.machine, 0, [(1, 0), (2, 0)])
    instance = "Name=gpu MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap[12-13]"
    (finding,) = findings(4, f"{instance}\nName=gpu File=/dev/nvidia[1-3]")
    assert "leave out gpu1.2, which" in finding


@pytest.mark.slow
@pytest.mark.parametrize("file", ["/dev/dri/card0", "/dev/nvidiactl", "/dev/nvidia7"])
def test_a_file_that_is_no_gpu_is_a_fault_and_no_job_starts_with_it(slurm, findings, file):
    add_console(slurm.bench.machine)
    slurm.bench.machine.node("nvidia7", 195, 7)
    (finding,) = findings(5, f"Name=gpu File={file}\n{GPUS}")
    assert finding.startswith("fault: a job that Slurm gives this gpu fails") and file in finding
    slurm.allocate()
    slurm.prolog(7, "0", status=69)
    assert file in slurm.scontrol.node and "requeue 7" in slurm.scontrol.calls
    slurm.hook("resume")
    assert "DRAIN" in slurm.scontrol.node

    assert findings(4, GPUS) == []
    slurm.hook("resume")
    assert slurm.scontrol.node == "IDLE|"


def test_a_file_of_a_driver_that_cgdev_does_not_know_is_a_warning(slurm, findings):
    slurm.bench.machine.node("dxg", 10, 127)
    (finding,) = findings(5, f"{GPUS}Name=gpu File=/dev/dxg")
    assert finding.startswith("warning: Slurm gives /dev/dxg as a GPU, but cgdev knows of no GPU")


def test_a_node_whose_name_is_not_its_hosts_is_compared_after_its_first_prolog(slurm):
    slurm.write("prolog", f"--state-dir={slurm.bench.state} hook slurm prolog")
    settings = f"TaskPlugin=task/cgroup\nProlog={slurm.etc}/prolog"
    slurm.configure("gpu:3", "Name=gpu File=/dev/nvidia[1-3]", settings)
    daemon = Daemon(slurm)
    try:
        daemon.start(node=None, plugin=False), daemon.given(0)
        assert any("leave out gpu1" in finding.message for finding in slurm.bench.node.check())
    finally:
        daemon.stop()
