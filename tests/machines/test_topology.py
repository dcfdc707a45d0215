import os
import subprocess

import pytest

import cgdev
from cgdev.hardware import topology
from cgdev.hardware.sysroot import Sysroot
from support import families
from support.bench import CGDEV, run
from support.tools import need


def summary(devices):
    return [(device.kind, device.pci, device.numa) for device in devices]


@pytest.fixture
def exported(bench):
    """The sample node as lstopo exports it."""
    need("lstopo", "lstopo-no-graphics", "--version")
    path = bench.directory / "machine.xml"
    variables = {**os.environ, "HWLOC_FSROOT": str(bench.machine.root)}
    command = ["lstopo-no-graphics", "--whole-io", "--of", "xml", path]
    subprocess.run(command, env={**variables, "HWLOC_COMPONENTS": "linux,stop"}, check=True)
    return path


def test_look_alikes_are_not_accelerators(bench):
    kinds = {device.pci: device.kind for device in bench.node.devices(all=True)}
    assert (kinds["0000:03:00.0"], kinds["0000:75:00.0"]) == ("other", "other")
    assert sorted(kinds.values()) == ["gpu"] * 4 + ["npu"] * 4 + ["other"] * 2


@pytest.mark.parametrize("ids", ["1002:515e", "1002:4752", "19e5:1711", "102b:0536", "1af4:1050"])
def test_a_console_chip_is_no_gpu(bench, ids):
    bench.empty_machine().pci("0000:03:00.0", ids, 0x0300)
    assert summary(bench.node.devices(all=True)) == [("other", "0000:03:00.0", (0,))]


def test_a_function_knows_its_place_in_the_tree(bench):
    machine = bench.empty_machine()
    for address, bridges in families.switch(machine, 0x80, 2, numa=1):
        machine.nvidia_gpu(address, int(address[6]), numa=1, below=bridges)
    first, second = topology.read(Sysroot(str(machine.root)))
    assert first.bridges == ("pci0000:80", "0000:80:01.0", "0000:81:00.0", "0000:82:00.0")
    assert (second.bridges[-1], second.numa) == ("0000:82:01.0", (1,))


def test_a_function_in_a_32_bit_domain_comes_from_sysfs(bench):
    bench.machine.pci("10000:00:01.0", "8086:2030", 0x0604)
    bench.machine.nvidia_gpu("10000:01:00.0", 9, numa=1, below=["10000:00:01.0"])
    gpu = bench.devices()["gpu4"]
    assert (gpu.pci, gpu.numa, gpu.nodes[0].minor) == ("10000:01:00.0", (1,), 9)
    functions = {f.address: f for f in topology.read(Sysroot(str(bench.machine.root)))}
    assert functions[gpu.pci].bridges == ("pci10000:00", "10000:00:01.0")
    assert "10000:00:01.0" not in [device.pci for device in bench.node.devices(all=True)]


def test_hwloc_variables_have_no_effect(bench, exported, tmp_path):
    def listed(state, **variables):
        command = [*CGDEV, "list", "--all", "--config", os.devnull, "--state-dir", tmp_path / state]
        return run(command, env={**os.environ, **variables}).stdout

    plain = listed("plain")
    assert listed("root", HWLOC_FSROOT=str(bench.machine.root)) == plain
    assert listed("file", HWLOC_XMLFILE=str(exported), HWLOC_THISSYSTEM="1") == plain
    moved = {**os.environ, "HWLOC_PCI_LOCALITY": "0000:18 0x2", "HWLOC_SYNTHETIC": "pu:1"}
    assert "0000:18:00.0  0 " in bench.cgdev("list", env=moved).stdout


def test_a_cpuset_changes_nothing(bench):
    machine = bench.machine
    machine.write("proc/mounts", "none /sys/fs/cgroup/cpuset cgroup rw,cpuset 0 0")
    machine.write("proc/self/cpuset", "/job")
    for name in ("cpus", "mems"):
        machine.write(f"sys/fs/cgroup/cpuset/job/cpuset.{name}", 0)
    assert [device.numa for device in bench.node.devices()[:4]] == [(0,), (0,), (1,), (1,)]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace('"', "'").encode(),
        lambda text: text.replace("<topology", "<!-- a\n<b> -->\n<topology", 1).encode(),
        lambda text: text.replace("UTF-8", "UTF-16").encode("utf-16"),
    ],
    ids=["plain", "windows", "quotes", "comment", "utf16"],
)
def test_an_xml_file_lists_as_its_machine_however_it_was_saved(bench, exported, resave):
    exported.write_bytes(resave(exported.read_text()))
    from_file = cgdev.Node(topology=exported, config=bench.config).devices(all=True)
    assert sorted(summary(from_file)) == sorted(summary(bench.node.devices(all=True)))


def test_an_xml_file_only_lists_and_plans(bench, exported):
    command = [*CGDEV, "--topology", exported, "--state-dir", bench.state, "grant", "j", "--gpus=2"]
    assert "would get gpu0, gpu1" in run([*command, "--dry-run"]).stdout
    assert "only lists and plans" in run(command, 65).stderr
    assert not bench.state.exists()


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "No such file"),
        ("", "not well-formed"),
        ('<topology version="2.0"><object', "not well-formed"),
        ("<html/>", "not hwloc's XML"),
        ('<topology version="2.0"><object type="Machine"/></topology>', "hwloc"),
        ('<topology version="9.0"/>', "too new"),
    ],
)
def test_an_unreadable_topology_is_an_error_and_never_this_machine(tmp_path, content, said):
    path = tmp_path / "machine.xml"
    if content is not None:
        path.write_text(content)
    refused = run([*CGDEV, "list", "--all", "--topology", path], 65)
    assert (refused.stdout, refused.stderr.count("\n")) == ("", 1)
    assert str(path) in refused.stderr
    assert said in refused.stderr


@pytest.mark.parametrize("sysroot", ["", "absent", "."])
def test_a_wrong_sysroot_is_an_error_and_never_this_machine(tmp_path, sysroot):
    refused = run([*CGDEV, "list", "--all", "--sysroot", sysroot], 65, cwd=tmp_path)
    assert "sysroot" in refused.stderr


def test_the_cache_lasts_while_the_boot_and_the_bus_do(root_bench, monkeypatch):
    loads = []
    real = topology._load
    monkeypatch.setattr(topology, "_load", lambda *source: loads.append(1) or real(*source))
    first = root_bench.node.devices(all=True)
    assert (root_bench.node.devices(all=True), len(loads)) == (first, 1)
    root_bench.machine.nvidia_gpu("0000:d8:00.0", 7)
    assert ("gpu4" in root_bench.devices(), len(loads)) == (True, 2)
    monkeypatch.setattr("cgdev.hardware.sysroot.boot_id", lambda: "another boot")
    assert ("gpu4" in root_bench.devices(), len(loads)) == (True, 3)
    (root_bench.state / "pci.json").write_text("{")
    assert ("gpu4" in root_bench.devices(), len(loads)) == (True, 4)


def test_a_pair_stays_on_one_socket(bench):
    machine = bench.empty_machine(numa_nodes=8, per_socket=4)
    for minor, numa in enumerate((1, 2, 6, 7)):
        machine.nvidia_gpu(f"0000:{minor + 1}0:00.0", minor, numa=numa)
    assert bench.planned(devices="gpu0", gpus=1) == ["gpu0", "gpu1"]
    assert bench.planned(devices="gpu3", gpus=1) == ["gpu2", "gpu3"]
