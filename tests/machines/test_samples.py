"""Captures of real machines, through the real hwloc."""

import json
import os
import random
import re
import subprocess
import tarfile
from itertools import combinations
from xml.etree import ElementTree

import pytest

import cgdev
from cgdev.context import Context
from cgdev.model.devices import Request
from cgdev.plan import placement
from support import families
from support.bench import CGDEV, run

MACHINES = [
    "aws-g4dn-metal-8xt4.xml",
    "aws-p4d-8xa100.xml",
    "aws-p5-8xh100.xml",
    "coral-ea-4xp100.v1.xml",
    "dgx2-16xv100.xml",
    "power8-4xp100.xml",
    "quartz-omnipath-nogpu.xml",
    "sysfs-pcidomain32.tar.bz2",
    "sysfs-xeonphi-mlx4.tar.bz2",
    "tioga-8xmi250x.xml",
    "turin-4xh200-nvml.xml",
    "westmere-3xtesla-es1000.xml",
]
FORMAT_3 = "dgx2-16xv100.v3.xml"
LARGE = [name for name in MACHINES if re.match(r"dgx2|aws-p[45]|tioga|turin", name)]


def unpack(archive, directory):
    with tarfile.open(archive) as tar:
        tar.extraction_filter = lambda member, _: member
        tar.extractall(directory)


def truth(samples):
    return json.loads((samples / "topologies/truth.json").read_text())


def assert_true_to(expected, devices):
    def addresses(kind):
        return sorted(device["pci"] for device in devices if device["kind"] == kind)

    assert len(devices) == len({device["pci"] for device in devices}) == expected["pci_total"]
    assert addresses("gpu") == expected["gpu"]
    assert addresses("npu") == expected["npu"]
    assert addresses("rdma") == sorted(expected["rdma"] + expected["slingshot"])
    assert set(expected["console_vga"] + expected["other_accel"]) <= set(addresses("other"))
    assert expected["numa"].items() <= {d["pci"]: d["numa"] for d in devices}.items()


def test_no_machine_is_left_out(samples):
    assert sorted(truth(samples)) == sorted([*MACHINES, FORMAT_3])


@pytest.mark.slow
@pytest.mark.parametrize("name", MACHINES)
def test_a_machine_lists_as_it_is(samples, tmp_path, name):
    source = ["--topology", samples / "topologies" / name]
    if not name.endswith(".xml"):
        unpack(source[1], tmp_path)
        source = ["--sysroot", next(tmp_path.iterdir())]
    options = [*source, "--config", os.devnull, "--state-dir", tmp_path / "state"]
    listed = run([*CGDEV, "list", "--all", "--json", *options])
    assert listed.stderr == ""
    assert_true_to(truth(samples)[name], json.loads(listed.stdout)["devices"])


def test_a_format_too_new_for_hwloc_says_so(samples):
    from cgdev._hwloc import ffi, lib

    release = tuple(map(int, re.findall(rb"\d+", ffi.string(lib.cgdev_hwloc_version()))[:2]))
    command = [*CGDEV, "list", "--all", "--json", "--topology", samples / "topologies" / FORMAT_3]
    if release < (2, 10):
        assert "version 3.0, is too new for hwloc 2." in run(command, 65).stderr
    else:
        assert_true_to(truth(samples)[FORMAT_3], json.loads(run(command).stdout)["devices"])


def test_the_list_is_the_same_with_three_back_ends_one_or_none(samples, tmp_path):
    lists = []
    for kept in ("cuda|opencl|nvml", "nvml", "nothing"):
        tree = ElementTree.parse(samples / "topologies/power8-4xp100.xml")
        for parent in tree.iter():
            for child in list(parent):
                is_back_end = child.get("type") == "OSDev" and not re.match(kept, child.get("name"))
                if is_back_end or child.tag.startswith("distances"):
                    parent.remove(child)
        tree.write(tmp_path / "machine.xml")
        lists.append(cgdev.Node(topology=tmp_path / "machine.xml", config=os.devnull).devices())
    assert [device.name for device in lists[0]] == ["gpu0", "gpu1", "gpu2", "gpu3"]
    assert lists[0] == lists[1] == lists[2]


def test_the_mi300x_capture_gives_63_partitions_on_8_gpus(samples, bench):
    machine = bench.empty_machine()
    buses = ["05", "27", "47", "65", "85", "a7", "c7", "e5"]
    for position, bus in enumerate(buses):
        families.amd_card(machine, f"0000:{bus}:00.0", position, "1002:74a1", 0x1200, spare=7)
    unpack(samples / "topologies/kfd-mi300x-cpx.tar.gz", machine.root)
    devices = bench.node.devices()
    assert [d.pci[5:7] for d in devices] == [bus for bus in buses for _ in range(8)][:63]
    assert [d.nodes[0].minor for d in devices] == list(range(128, 191))
    assert [d.name for d in devices[7:9]] == ["gpu0.7", "gpu1.0"]
    assert {(d.state, d.uuid) for d in devices} == {("free", None)}


def test_the_mi210_capture_gives_8_gpus_in_kfd_order_and_two_hives(samples, bench):
    machine = bench.empty_machine()
    buses = ["63", "43", "03", "26", "e3", "c3", "83", "a3"]
    for position, bus in enumerate(buses):
        # NUMA nodes cut across the hives here, to show which of the two counts first.
        families.amd_card(machine, f"0000:{bus}:00.0", position, numa=position % 2)
    unpack(samples / "topologies/kfd-mi210.tar.gz", machine.root)
    devices = bench.node.devices()
    assert [(d.name, d.pci[5:7]) for d in devices] == [(f"gpu{n}", b) for n, b in enumerate(buses)]
    assert [d.nodes[0].path for d in devices] == [f"/dev/dri/renderD{n}" for n in range(128, 136)]
    assert len({device.uuid for device in devices}) == 8
    plan = bench.node.grant("j", gpus=4, dry_run=True)
    assert [device.name for device in plan.devices] == ["gpu0", "gpu1", "gpu2", "gpu3"]


def distances(path):
    """How far apart each two functions are, read from the XML without hwloc or cgdev.

    0 is one switch, 1 one root port, 2 one host bridge, 3 one NUMA node, 4 one socket, and 5
    nothing in common.
    """
    places = {}

    def walk(element, socket, nodeset, bridges):
        socket = element if element.get("type") == "Package" else socket
        if element.get("type") == "PCIDev":
            places[element.get("pci_busid")] = socket, nodeset, bridges
        below = [*bridges, element] if element.get("type") == "Bridge" else bridges
        for child in element:
            walk(child, socket, element.get("nodeset", nodeset), below)

    def distance(one, other):
        (socket, numa, ours), (other_socket, other_numa, theirs) = places[one], places[other]
        common = sum(a is b for a, b in zip(ours, theirs))
        if common < 2:
            return 2 if common else 3 if numa == other_numa else 4 if socket is other_socket else 5
        return 0 if len(ours) == len(theirs) <= common + 1 else 1

    walk(ElementTree.fromstring(path.read_bytes()), None, None, [])
    return {(a, b): distance(a, b) for a in places for b in places}


def occupied(devices, rng):
    share = rng.choice([0, 0.2, 0.4])
    return [d._replace(state="leased", jobs=("x",)) if rng.random() < share else d for d in devices]


def exclusive_inventory(samples, tmp_path, name):
    (tmp_path / "cgdev.toml").write_text("[rdma]\nexclusive = true")
    path = samples / "topologies" / name
    return Context(topology=path, config=tmp_path / "cgdev.toml").scan(), distances(path)


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.slow
def test_no_set_has_closer_links_than_the_chosen_one(samples, tmp_path, name):
    inventory, apart = exclusive_inventory(samples, tmp_path, name)

    def worst_first(devices):
        return sorted((apart[a.pci, b.pci] for a, b in combinations(devices, 2)), reverse=True)

    for seed in range(12):
        devices = occupied(inventory.devices, random.Random(seed))
        free = [device for device in devices if device.kind == "gpu" and device.state == "free"]
        for count in range(1, len(free) + 1):
            chosen = placement.choose(devices, Request(gpus=count), inventory.providers)
            assert set(chosen) <= set(free)
            assert len(chosen) == count
            assert worst_first(chosen) == min(map(worst_first, combinations(free, count)))


@pytest.mark.parametrize("name", [name for name in LARGE if "dgx2" not in name])
def test_each_gpu_gets_a_nearest_adapter(samples, tmp_path, name):
    inventory, apart = exclusive_inventory(samples, tmp_path, name)
    for seed in range(12):
        devices = occupied(inventory.devices, random.Random(seed))
        gpus, adapters = (
            [d for d in devices if d.kind == kind and d.state == "free"] for kind in ("gpu", "rdma")
        )
        for count in range(1, len(gpus) + 1) if adapters else ():
            request = Request(gpus=count, nics=min(count, len(adapters)))
            chosen = placement.choose(devices, request, inventory.providers)
            mine = [device for device in chosen if device.kind == "gpu"]
            for given in (set(chosen) - set(mine), placement.nearest(adapters, mine)):
                for gpu in mine:
                    best = min(apart[gpu.pci, adapter.pci] for adapter in adapters)
                    assert min(apart[gpu.pci, adapter.pci] for adapter in given) == best


def test_this_machine_lists_what_lspci_lists(tmp_path):
    try:
        rows = subprocess.check_output(["lspci", "-Dn"], text=True).splitlines()
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs lspci and a PCI bus")
    devices = cgdev.Node(config=os.devnull, state_dir=tmp_path).devices(all=True)
    expected = {row.split()[0] for row in rows if row.split()[1] != "0604:"}
    assert {device.pci for device in devices} - {None} == expected


@pytest.mark.parametrize("name", ["aws-p4d-8xa100.xml", "tioga-8xmi250x.xml"])
def test_jobs_in_a_row_each_get_a_gpu_whose_nearest_adapter_is_free(samples, tmp_path, name):
    inventory, apart = exclusive_inventory(samples, tmp_path, name)
    devices = inventory.devices
    for _ in range(4):
        gpu, adapter = placement.choose(devices, Request(gpus=1, nics=1), inventory.providers)
        nearest = min(apart[gpu.pci, other.pci] for other in devices if other.kind == "rdma")
        assert apart[gpu.pci, adapter.pci] == nearest
        devices = [d._replace(state="leased") if d in (gpu, adapter) else d for d in devices]


def test_nvlink_in_an_export_makes_hives(samples):
    def hives(name):
        gpus = Context(topology=samples / "topologies" / name, config=os.devnull).scan().devices
        return [gpu.hive and gpu.hive == gpus[0].hive for gpu in gpus if gpu.kind == "gpu"]

    assert hives("power8-4xp100.xml") == [True, True, False, False]
    assert hives("turin-4xh200-nvml.xml") == [True] * 4
    assert hives("aws-p4d-8xa100.xml") == [None] * 8
