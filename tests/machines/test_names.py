"""The record of the cards, and what happens to a family whose provider fails."""

import shutil

import pytest

import cgdev
from cgdev import state
from support import families


def addresses(bench):
    return {name: device.pci for name, device in bench.devices().items()}


def test_a_lost_card_keeps_its_row_and_shifts_no_name(root_bench):
    before = addresses(root_bench)
    families.unplug(root_bench.machine, "0000:3b:00.0")
    families.unplug(root_bench.machine, "0000:c1:00.0")
    assert addresses(root_bench) == before
    missing = [d.name for d in root_bench.node.devices() if d.state == "missing" and d.reason]
    assert missing == ["gpu1", "npu0"]
    with pytest.raises(cgdev.NodeFaultError, match="gpu1 is missing"):
        root_bench.node.grant("j", devices="gpu1", dry_run=True)


def test_a_new_card_gets_the_next_name_wherever_it_sits(root_bench):
    before = addresses(root_bench)
    root_bench.machine.nvidia_gpu("0000:04:00.0", 4)
    assert addresses(root_bench) == {**before, "gpu4": "0000:04:00.0"}


def test_names_wait_for_the_driver_to_give_the_vendors_order(root_bench):
    tables = {path: path.read_text() for path in root_bench.machine.root.rglob("*bdf_to_devid")}
    for path in tables:
        path.unlink()
    shutil.move(root_bench.machine.root / "dev", root_bench.directory / "dev")
    shutil.move(root_bench.machine.root / "sys/class", root_bench.directory / "class")
    assert root_bench.devices()["npu0"].state == "unusable"
    shutil.move(root_bench.directory / "dev", root_bench.machine.root / "dev")
    for path, text in tables.items():
        path.write_text(text)
    assert addresses(root_bench)["npu0"] == "0000:c1:00.0"


def test_a_sysroot_never_enters_this_machines_record(root_bench, monkeypatch):
    monkeypatch.setattr(state, "RUN_DIRECTORY", str(root_bench.state))
    monkeypatch.setattr(state, "LIB_DIRECTORY", str(root_bench.state))
    assert len(cgdev.Node(sysroot=root_bench.machine.root, config=root_bench.config).devices()) == 8
    assert not root_bench.state.exists()


def test_names_hold_while_var_cannot_be_written(root_bench):
    (root_bench.state / "inventory.json.new").mkdir(parents=True)
    before = addresses(root_bench)
    families.unplug(root_bench.machine, "0000:18:00.0")
    assert addresses(root_bench) == before
    assert not (root_bench.state / "inventory.json").exists()


def test_a_failed_provider_is_shown_and_leaves_the_others_working(root_bench):
    for table in root_bench.machine.root.rglob("*bdf_to_devid"):
        table.write_text("nonsense")
    listed = root_bench.cgdev("list", "--json")
    assert "warning: cannot read the ascend devices" in listed.stderr
    devices = root_bench.json("list")["devices"]
    assert {(d["kind"], d["state"]) for d in devices} == {("gpu", "free"), ("npu", "unusable")}
    assert "nonsense" in devices[-1]["reason"]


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
    assert root_bench.node._site.ledger().marks.faults == {}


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


def test_what_a_caller_does_to_a_device_stays_with_that_device(root_bench):
    first, second = root_bench.node.devices()[:2]
    first.as_json()["details"]["json"] = 1
    second.details["attribute"] = 1
    assert [device.details for device in (first, *root_bench.node.devices()[:2])] == [{}] * 3


def test_a_value_of_the_wrong_type_is_bad_input(root_bench):
    node = root_bench.node
    for call in (
        lambda: node.grant("j", gpus=1, model=5, dry_run=True),
        lambda: node.offline(0, reason="fan"),
        lambda: node.offline("gpu0", reason=None),
        lambda: node.online(0),
        lambda: node.reset(0),
    ):
        with pytest.raises(cgdev.BadInputError, match=r"text|reason"):
            call()


def test_a_card_that_was_always_split_is_a_fault_once_its_driver_drops_it(root_bench):
    families.mig(root_bench.machine, 0, [(1, 0), (2, 0)])
    assert "gpu1.1" in root_bench.devices()
    shutil.rmtree(root_bench.machine.root / "proc/driver/nvidia/gpus/0000:3b:00.0")
    assert about(root_bench.node.check()) == [("fault", "card-unusable")]
