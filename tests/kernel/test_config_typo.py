"""What the commands do about a typo in the config file. The hooks' part is in tests/contract."""

import pytest

import cgdev
from support.marks import only_v2

pytestmark = only_v2


@pytest.fixture
def typo(kernel):
    kernel.cgdev("prepare")
    kernel.configure("polcy = 1")
    return kernel


@pytest.mark.parametrize("options", [[], ["--repair"]])
def test_check_calls_it_a_fault_and_still_checks_the_jobs(kernel, options):
    kernel.node.grant("7", gpus=1, pid=kernel.prober().pid)
    (kernel.machine.root / "dev/nvidia-uvm").unlink()
    kernel.configure("polcy = 1")
    fault, other = kernel.cgdev("check", *options, status=1).stdout.splitlines()
    assert fault.startswith("fault: using the last valid config") and "key 'polcy'" in fault
    assert "/dev/nvidia-uvm" in other


def test_check_names_the_key_where_there_is_nothing_to_fall_back_on(kernel):
    kernel.configure("polcy = 1")
    said = kernel.cgdev("check", "--json", status=1).stdout
    assert '"cause": "config"' in said and "'polcy'" in said and "no job can start" in said


def test_the_metrics_go_on_and_count_it(typo):
    assert "cgdev_check_faults 1.0" in typo.cgdev("metrics").stdout


@pytest.mark.parametrize("command", ["reset --auto", "reset gpu0", "check --accept", "grant 7"])
def test_other_commands_do_not_fall_back(typo, command):
    assert "unknown key 'polcy'" in typo.cgdev(*command.split(), status=78).stderr


def test_the_first_process_of_a_job_gets_the_rules_of_its_grant(kernel):
    task = kernel.prober()
    parent, kernel.parent = kernel.parent, None
    kernel.node.grant("7", devices="gpu0")
    kernel.configure('policy = "strict"')
    kernel.cgdev("join", "7", "--pid", task.pid, "--cgroup-parent", parent)
    assert "nvidia0" not in task.opens(kernel.machine)
    assert task.access(kernel.machine.node("other", 60, 0)) == "ok"


@pytest.mark.parametrize("has_last_valid", [True, False])
def test_the_commands_of_a_running_job_need_no_config(kernel, has_last_valid):
    task = kernel.prober()
    kernel.node.grant("7", gpus=1)
    kernel.configure("polcy = 1")
    if not has_last_valid:
        next(kernel.state.glob("last-config*")).unlink()
    (kernel.directory / "config.json").write_text('{"ociVersion": "1.0.2"}')
    assert "gpu0" in kernel.cgdev("jobs").stdout
    assert "CUDA_VISIBLE_DEVICES=0" in kernel.cgdev("env", "7").stdout
    kernel.cgdev("oci", "7", "--bundle", kernel.directory)
    kernel.cgdev("join", "7", "--pid", task.pid)
    kernel.cgdev("release", "7")
    assert "gpu0" in kernel.cgdev("history").stdout
    with pytest.raises(cgdev.ConfigError, match="polcy"):
        cgdev.Node(**kernel.keywords)
