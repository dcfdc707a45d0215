import pytest

import cgdev
from cgdev.demo.machine import DAVINCI
from cgdev.hardware.providers.ascend import dcmi
from support import scratch
from support.families import build_dcmi

BUSES_OF_A_910A = ["61", "db", "b2", "3e", "60", "da", "b1", "3d"]


def chips(bench):
    return [
        (d.name, d.pci and d.pci[5:7], d.nodes and d.nodes[0].minor) for d in bench.node.devices()
    ]


def tables(machine):
    return list(machine.root.glob("sys/devices/*/*/devdrv_sysfs_bdf_to_devid"))


@pytest.mark.parametrize("old", [False, True], ids=["new-table", "old-table"])
def test_names_follow_physical_ids_and_not_pci_order(bench, old):
    machine = bench.empty_machine()
    machine.ascend_npus([f"0000:{bus}:00.0" for bus in BUSES_OF_A_910A], "d801")
    for table in tables(machine) if old else ():
        table.write_text("".join(f"{b}:00.0 ---> {n}\n" for n, b in enumerate(BUSES_OF_A_910A)))
    assert chips(bench) == [(f"npu{n}", bus, n) for n, bus in enumerate(BUSES_OF_A_910A)]


def test_a_duo_is_two_chips_behind_one_function(bench):
    addresses = ["0000:81:00.0", "0000:81:00.0", "0000:01:00.0", "0000:01:00.0"]
    bench.empty_machine().ascend_npus(addresses, "d500", subdevice=0x0110)
    assert chips(bench) == [
        ("npu0", "81", 0),
        ("npu1", "81", 1),
        ("npu2", "01", 2),
        ("npu3", "01", 3),
    ]
    plan = bench.node.grant("j", devices="1:0.0", dry_run=True)
    assert [device.name for device in plan.devices] == ["npu2", "npu3"]


@pytest.mark.parametrize("each", [1, 2], ids=["single", "duo"])
def test_domains_that_share_an_address_are_told_apart(bench, each):
    addresses = [f"000{domain}:01:00.0" for domain in (2, 0, 1) for _ in range(each)]
    bench.empty_machine().ascend_npus(addresses, "d500", subdevice=0x0110 * (each - 1))
    assert [(d.pci, d.nodes[0].minor) for d in bench.node.devices()] == [*zip(addresses, range(6))]


def test_a_node_is_found_by_its_minor_and_not_by_its_name(root_bench):
    machine = root_bench.empty_machine()
    machine.ascend_npus(["0000:01:00.0", "0000:02:00.0"], "d806")
    dev = machine.root / "dev"
    for old, new in (("0", "x"), ("1", "0"), ("x", "1")):
        (dev / f"davinci{old}").rename(dev / f"davinci{new}")
    assert [d.nodes[0].path for d in root_bench.node.devices()] == [
        "/dev/davinci1",
        "/dev/davinci0",
    ]
    (dev / "davinci0").unlink()
    assert root_bench.devices()["npu1"].reason == "no /dev/davinci device file has minor 1"


def test_the_runtimes_variable_never_holds_host_ids_in_a_confined_job(bench):
    def value():
        return bench.node.grant("j", devices="npu2,npu3", dry_run=True).env[variable]

    variable = "ASCEND_RT_VISIBLE_DEVICES"
    assert value() is None
    bench.configure('mode = "audit"')
    assert value() == "2,3"


def test_without_root_the_record_stands_in_for_the_table(root_bench):
    for table in tables(root_bench.machine):
        table.chmod(0o440)
    with scratch.as_user(4242):
        assert "run cgdev prepare" in root_bench.devices()["npu0"].reason
    as_root = root_bench.node.devices()
    with scratch.as_user(4242):
        assert root_bench.node.devices() == as_root


@pytest.fixture
def with_dcmi(root_bench, monkeypatch):
    def install(listed, *flags):
        library = build_dcmi(root_bench.directory, *flags)
        root_bench.configure(f'[ascend]\ndcmi_library = "{library}"')
        monkeypatch.setenv("STAND_IN_CHIPS", listed)
        for table in tables(root_bench.machine):
            table.unlink()

    return install


def two_duos(bench, with_dcmi, *flags):
    addresses = ["0000:81:00.0", "0000:81:00.0", "0000:01:00.0", "0000:01:00.0"]
    bench.empty_machine().ascend_npus(addresses, "d500", subdevice=0x0110)
    with_dcmi("32896:0:81 32896:1:81 8:2:01 8:3:01", *flags)


@pytest.mark.parametrize("flags", [[], ["-DOLD_NAMES"]], ids=["current", "old"])
def test_dcmi_maps_the_chips_where_sysfs_has_no_table(root_bench, with_dcmi, flags):
    two_duos(root_bench, with_dcmi, *flags)
    expected = [("npu0", "81", 0), ("npu1", "81", 1), ("npu2", "01", 2), ("npu3", "01", 3)]
    assert chips(root_bench) == expected


def test_a_950_needs_no_pci_address(root_bench, with_dcmi, cgroup):
    machine = root_bench.empty_machine()
    machine.ascend_npus(["0000:05:00.0"], "d806")
    for minor in (1, 2):
        machine.node(f"davinci{minor}", DAVINCI, minor)
    with_dcmi("0:0:05 1:2:0 2:1:0", "-DASCEND_950")
    assert chips(root_bench) == [("npu0", "05", 0), ("npu1", None, 1), ("npu2", None, 2)]
    root_bench.parent = cgroup
    opened = root_bench.start("j", devices="npu2").opens(machine)
    assert opened == {"davinci2", "davinci_manager", "devmm_svm", "hisi_hdc"}


@pytest.mark.parametrize(
    ("fault", "said"),
    [("init", "dcmi_init returned -8005"), ("crash", "DCMI crashed"), ("hang", "gave no answer")],
)
def test_a_failing_dcmi_costs_only_the_npus(root_bench, with_dcmi, monkeypatch, fault, said):
    with_dcmi("")
    monkeypatch.setenv("STAND_IN_FAULT", fault)
    if fault == "hang":
        monkeypatch.setattr(dcmi, "SECONDS", 0.3)
    devices = root_bench.devices()
    assert (devices["gpu0"].state, devices["npu0"].state) == ("free", "unusable")
    assert said in devices["npu0"].reason


def test_a_chip_that_does_not_answer_costs_no_other(root_bench, with_dcmi, monkeypatch):
    with_dcmi("0:0:c1 1:1:01 2:2:c2 3:3:02")
    monkeypatch.setenv("STAND_IN_FAULT", "chip1")
    states = {d.pci[5:7]: d.state for d in root_bench.node.devices() if d.kind == "npu"}
    assert states == {"c1": "free", "01": "unusable", "c2": "free", "02": "free"}


def test_a_jobs_start_uses_the_record_and_not_dcmi(root_bench, with_dcmi, monkeypatch):
    two_duos(root_bench, with_dcmi)
    root_bench.node.prepare()
    monkeypatch.setattr(dcmi, "chips", lambda _: pytest.fail("DCMI was asked"))
    plan = root_bench.node.grant("j", devices="npu3", dry_run=True)
    assert plan.devices[0].nodes == (cgdev.DeviceNode("/dev/davinci3", DAVINCI, 3),)


def test_with_no_record_only_a_job_that_wants_npus_waits_for_dcmi(
    root_bench, with_dcmi, monkeypatch
):
    with_dcmi("0:0:c1 1:1:01 2:2:c2 3:3:02")
    assert root_bench.node.grant("j", npus=1, dry_run=True).devices[0].pci == "0000:c1:00.0"
    monkeypatch.setattr(dcmi, "chips", lambda _: pytest.fail("DCMI was asked"))
    assert len(root_bench.node.grant("j", gpus=1, dry_run=True).devices) == 1
