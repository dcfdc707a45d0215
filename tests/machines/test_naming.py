"""The record of the cards, and what happens to a family whose provider fails."""

import shutil

import pytest

import cgdev
from cgdev.state import store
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
    monkeypatch.setattr(store, "RUN_DIRECTORY", str(root_bench.state))
    monkeypatch.setattr(store, "LIB_DIRECTORY", str(root_bench.state))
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


def test_a_split_card_answers_to_its_own_uuid(root_bench):
    uuid = root_bench.devices()["gpu1"].uuid
    families.mig(root_bench.machine, 0, [(1, 0)])
    assert [device.name for device in root_bench.node.offline(uuid, reason="Xid 79")] == ["gpu1.1"]
    families.mig(root_bench.machine, 0, [(2, 0)])
    assert root_bench.devices()["gpu1.2"].state == "offline"
