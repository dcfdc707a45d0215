"""A card whose driver never answers. A pipe with no writer stands for its file."""

import os
import signal
import time

import pytest

import cgdev
from cgdev.hardware import sysroot
from cgdev.system import forked, processes
from support import families
from support.marks import only_v2

pytestmark = pytest.mark.filterwarnings("ignore::cgdev.CgdevWarning")


def information(bench, bus="3b"):
    return bench.machine.root / f"proc/driver/nvidia/gpus/0000:{bus}:00.0/information"


@pytest.fixture
def no_long_wait(monkeypatch):
    """A call that took the patient way would fail."""
    monkeypatch.delitem(sysroot.SECONDS, "patient")


@pytest.mark.slow
@only_v2
@pytest.mark.parametrize("is_recorded", [False, True])
def test_everything_else_goes_on(kernel, no_long_wait, is_recorded):
    if is_recorded:
        kernel.devices()
    families.hang(information(kernel))
    assert kernel.start("cpu").opens(kernel.machine) == set()
    three = kernel.start("three", gpus=3)
    assert three.opens(kernel.machine) >= {"nvidia1", "nvidia2", "nvidia3"}
    assert "nvidia0" not in three.opens(kernel.machine)
    assert [device.vendor_index for device in three.job.devices] == [0, 2, 3]
    kernel.start("npu", npus=1)
    assert "cgdev_check_warnings 1.0" in kernel.node.metrics()
    assert [device.name for device in kernel.node.offline("gpu1", reason="hung")] == ["gpu1"]


@pytest.mark.slow
@only_v2
@pytest.mark.parametrize("buses", [["3b"], ["18", "3b", "86", "af"]], ids=["one", "all"])
def test_the_timer_takes_it_out_and_puts_it_back(kernel, monkeypatch, buses):
    monkeypatch.setitem(sysroot.SECONDS, "patient", 0.5)
    kernel.node.prepare()
    texts = {information(kernel, bus): information(kernel, bus).read_text() for bus in buses}
    for path in texts:
        families.hang(path)
    health = kernel.node.health()[1][1]
    assert (health.level, health.codes) == ("pre-isolated", ("no-answer",))
    with pytest.raises(cgdev.BusyError, match="gives no answer"):
        kernel.node.grant("j", devices="gpu1")
    assert len([finding for finding in kernel.node.tend() if finding.device]) == len(buses)
    assert kernel.devices()["gpu1"].state == "offline"
    for path, text in texts.items():
        path.unlink()
        path.write_text(text)
    assert {finding.cause for finding in kernel.node.tend() if finding.device} == {"recovered"}


def test_a_job_that_needs_a_slow_card_waits_for_it(root_bench):
    root_bench.devices()
    with families.slow(information(root_bench)):
        assert root_bench.planned(devices="gpu1") == ["gpu1"]


def test_a_job_that_needs_a_slow_adapter_waits_for_it(root_bench):
    directory = families.adapter(root_bench.machine, "0000:60:00.0", "mlx5_0", 0)
    root_bench.configure("[rdma]\nenable = true")
    with families.slow(directory / "infiniband/mlx5_0/ports/1/state"):
        assert root_bench.node.grant("j", dry_run=True).env["UCX_NET_DEVICES"] == "mlx5_0:1"


@only_v2
def test_a_request_that_the_card_could_not_help_does_not_wait(kernel, no_long_wait):
    kernel.start("j", gpus=3)
    free = next(device for device in kernel.node.devices() if device.state == "free")
    families.hang(information(kernel, free.pci[5:7]))
    kernel.node.grant("j", gpus=3)
    with pytest.raises(cgdev.BusyError):
        kernel.node.grant("k", gpus=2)


def test_a_config_space_that_is_locked_for_a_reset_stops_no_one_else(root_bench, monkeypatch):
    monkeypatch.setitem(sysroot.SECONDS, "patient", 0.5)
    root_bench.devices()
    families.hang(root_bench.machine.root / "sys/bus/pci/devices/0000:3b:00.0/config")
    assert (root_bench.planned(), root_bench.planned(devices="gpu0")) == ([], ["gpu0"])
    assert [finding.device for finding in root_bench.node.tend() if finding.device] == ["gpu1"]
    assert root_bench.planned(gpus=3) == ["gpu0", "gpu2", "gpu3"]


def test_a_jobs_start_reads_no_file_again_until_the_driver_makes_it_anew(root_bench, monkeypatch):
    time.sleep(root_bench.machine and 0.05)
    root_bench.devices()
    asked, ask = [], forked.call_for_each
    monkeypatch.setattr(forked, "call_for_each", lambda *a: asked.extend(a[2]) or ask(*a))
    root_bench.planned(gpus=1)
    families.edit_information(root_bench.machine, "0000:3b:00.0", "No", "Yes")
    assert (root_bench.planned(gpus=3), asked) == (["gpu0", "gpu2", "gpu3"], ["0000:3b:00.0"])


def test_a_child_that_cannot_be_killed_gets_no_company(root_bench, monkeypatch):
    root_bench.devices()
    families.hang(information(root_bench))
    spared, kill = set(), os.kill
    monkeypatch.setattr(os, "kill", lambda pid, _: spared.add(pid))
    try:
        for _ in range(3):
            assert root_bench.planned(gpus=3) == ["gpu0", "gpu2", "gpu3"]
        assert len([pid for pid in spared if processes.find(pid)]) == 1
    finally:
        for pid in filter(processes.find, spared):
            kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def test_an_adapter_whose_firmware_hangs_costs_only_itself(root_bench, no_long_wait):
    first = families.adapter(root_bench.machine, "0000:60:00.0", "mlx5_0", 0)
    families.adapter(root_bench.machine, "0000:61:00.0", "mlx5_1", 1)
    families.hang(first / "infiniband/mlx5_0/ports/1/state")
    job = root_bench.node.grant("j", gpus=1, rdma=True, dry_run=True)
    assert job.env["UCX_NET_DEVICES"] == "mlx5_1:1"


def test_a_child_that_only_lacks_a_cpu_is_not_cut_off():
    def spin(item):
        end = time.monotonic() + 0.3
        while time.monotonic() < end:
            pass
        return item

    assert forked.call_for_each("it", lambda: spin, ["a"], 0.05).answers == {"a": "a"}
