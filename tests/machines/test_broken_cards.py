"""Which broken cards are faults of the node, and which are left out on purpose."""

import os
import shutil

import pytest

import cgdev
from support import families


def about(findings):
    return [(finding.severity, finding.cause) for finding in findings if finding.device]


def test_a_card_that_is_excluded_on_purpose_is_no_fault(root_bench):
    root_bench.node.prepare()
    families.edit_information(root_bench.machine, "0000:3b:00.0", "No", "Yes")
    assert about(root_bench.node.check()) == [("fault", "card-unusable")]
    assert about(root_bench.node.tend()) == [("warning", "device-fault")]
    root_bench.node.check(accept=True)
    root_bench.node.tend()
    root_bench.node.devices()
    assert about(root_bench.node.check()) == [("warning", "card-unusable")]
    assert root_bench.node._context.ledger().marks.faults == {}


@pytest.mark.parametrize(
    ("ids", "state", "finding"),
    [
        ("101b", "unusable", ("warning", "card-unusable")),
        ("ffff", "missing", ("fault", "card-missing")),
    ],
)
def test_an_ethernet_card_that_loses_its_rdma_device_is_not_gone(root_bench, ids, state, finding):
    """The second port of a RoCE bond loses it. The other case is another card in the slot."""
    machine = root_bench.machine
    directory = families.adapter(machine, "0000:5e:00.0", "mlx5_0", 0, class_id=0x0200)
    assert root_bench.devices()["nic0"].state == "free"
    for part in directory.glob("infiniband*"):
        shutil.rmtree(part)
    if ids != "101b":
        families.unplug(machine, "0000:5e:00.0")
        machine.pci("0000:5e:00.0", f"15b3:{ids}", 0x0200)
        (root_bench.state / "pci.json").unlink()
    rows = [d.state for d in root_bench.node.devices(all=True) if d.pci == "0000:5e:00.0"]
    assert rows == [state] + ["free"] * (state == "missing")
    assert about(root_bench.node.check()) == [finding]
    assert about(root_bench.node.check(accept=True)) == []


@pytest.mark.parametrize("first_excluded", [False, True])
def test_a_card_that_worked_only_in_parts_is_a_fault_without_its_driver(root_bench, first_excluded):
    if first_excluded:
        families.edit_information(root_bench.machine, "0000:3b:00.0", "No", "Yes")
        root_bench.devices()
        families.edit_information(root_bench.machine, "0000:3b:00.0", "Yes", "No")
    families.mig(root_bench.machine, 0, [(1, 0), (2, 0)])
    assert "gpu1.1" in root_bench.devices()
    shutil.rmtree(root_bench.machine.root / "proc/driver/nvidia/gpus/0000:3b:00.0")
    assert about(root_bench.node.check()) == [("fault", "card-unusable")]


def test_a_described_card_that_never_worked_is_no_fault(root_bench):
    root_bench.configure('[family.fpga]\npci = ["10ee:5001"]\nnodes = ["drm/renderD*"]')
    families.drm(
        root_bench.machine, root_bench.machine.pci("0000:34:00.1", "10ee:5001", 0x1200), 9, 140
    )
    root_bench.machine.pci("0000:35:00.1", "10ee:5001", 0x1200)
    assert root_bench.devices()["fpga1"].state == "unusable"
    assert about(root_bench.node.check()) == [("warning", "card-unusable")]


def test_an_ethernet_card_that_loses_its_driver_is_the_nodes_fault(root_bench):
    root_bench.configure("[rdma]\nexclusive = true")
    directory = families.adapter(root_bench.machine, "0000:5e:00.0", "mlx5_0", 0, class_id=0x0200)
    root_bench.devices()
    (directory / "driver").unlink()
    for part in directory.glob("infiniband*"):
        shutil.rmtree(part)
    assert about(root_bench.node.check()) == [("fault", "card-unusable")]
    for name in ("mlx5_0", "/dev/infiniband/uverbs0"):
        with pytest.raises(cgdev.NodeFaultError, match="nic0 is unusable"):
            root_bench.node.grant("j", devices=name, dry_run=True)


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_lost_adapter_is_taken_out_only_where_adapters_are_leased(root_bench, exclusive):
    root_bench.configure("[rdma]\nexclusive = true" * exclusive)
    families.adapter(root_bench.machine, "0000:5e:00.0", "mlx5_0", 0)
    root_bench.devices()
    families.unplug(root_bench.machine, "0000:5e:00.0")
    assert about(root_bench.node.check()) == [("fault", "card-missing")]
    assert about(root_bench.node.tend()) == [("warning", "device-fault")] * exclusive


def test_the_procfs_file_of_a_gpu_that_is_off_the_bus_is_not_read(root_bench):
    root_bench.node.prepare()
    families.fall_off_the_bus(root_bench.machine, "0000:3b:00.0")
    # Whoever opens this pipe waits for good, as a reader of the real file can.
    file = root_bench.machine.root / "proc/driver/nvidia/gpus/0000:3b:00.0/information"
    file.unlink(), os.mkfifo(file)
    gpu = root_bench.devices()["gpu1"]
    assert (gpu.state, gpu.reason[:25]) == ("unusable", "it has fallen off the bus")
