"""From Slurm's files to the device that an index means."""

import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from slurm_node import GPUS, NPUS, SlurmNode

from cgdev.errors import ConfigError, NodeFaultError
from cgdev.schedulers.slurm import controller, hostlist
from cgdev.schedulers.slurm.conf import Conf
from support import families
from support.bench import run
from support.tools import need

BY_MINOR = ["gpu1", "gpu3", "gpu0", "gpu2"]
BY_BUS = ["gpu0", "gpu1", "gpu2", "gpu3"]
LISTS = ["n[8-11],login", "r[1-2]n[01-03,9]", "/dev/nvidia[3,0-1]", "a,b c", "n[099-101]"]


@pytest.fixture
def slurm(root_bench):
    return SlurmNode(root_bench)


@pytest.mark.parametrize("text", LISTS)
def test_lists_expand_as_slurms_own_do(slurm, text):
    slurm.write("slurm.conf", "ClusterName=none\nSlurmctldHost=localhost\n")
    need("slurm-client", "env", f"SLURM_CONF={slurm.etc}/slurm.conf", "scontrol", "--version")
    command = ["scontrol", "show", "hostnames", text]
    env = slurm.env(PATH=os.environ["PATH"])
    theirs = subprocess.check_output(command, env=env, text=True).split()
    assert hostlist.expand(text) == theirs


@given(
    st.sampled_from([*LISTS, "n[1-20]1"]), st.from_regex(r"(r[0-2])?n[0189]{1,3}", fullmatch=True)
)
def test_a_list_contains_just_what_it_expands_to(text, name):
    assert hostlist.contains(text, name) == (name in hostlist.expand(text))
    assert all(hostlist.contains(text, each) for each in hostlist.expand(text))


@pytest.mark.parametrize("text", ["n[1-", "n1]", "n[3-1]", "n[a]", "n[]", "n[0-99999999999]"])
def test_a_bad_list_is_refused(text):
    with pytest.raises(ValueError, match=r"bracket|range|more than"):
        hostlist.expand(text)


@pytest.mark.parametrize(
    "text",
    [
        GPUS,
        "\ufeffName=gpu File=/dev/nvidia[0-1]\r\nName=gpu File=/dev/nvidia[2-3]\r\n",
        "  NAME = GPU\tfiles=/dev/nvidia0,/dev/nvidia[1-3]  # File=/dev/nvidia9",
        'Name=gpu \\ # comment\r\n   File="/dev/nvidia[0-3]" \\\n',
        "Name=gpu File=/dev/nvi\\\ndia[0-3]\n# Zürich \\\nAutoDetect=off",
        "NodeName=n[2-9] Name=gpu File=/dev/nvidia3\nnodename=m1,n[0-1] " + GPUS,
        "NodeName=n1 Name=gpu File=/dev/nvidia[2-3]\nName=gpu File=/dev/nvidia[0-1]",
        "include more.conf\nInclude gres.d/*.conf\n",
        "AutoDetect=nvml\nNodeName=n1 AutoDetect=off " + GPUS,
        "NodeName=n2 AutoDetect=nvml\n" + GPUS,
    ],
)
def test_gres_conf_as_people_save_it(slurm, text):
    slurm.write("more.conf", GPUS)
    slurm.configure("gpu:4", text)
    assert slurm.order() == BY_MINOR


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("NodeName=n1 Gres=gpu:a:2,gpu:b:2", ["gpu1", "gpu2", "gpu3", "gpu0"]),
        (
            "NodeName=n1 Gres=gpu:B:2(S:0,1),bandwidth:lustre:no_consume:4G,gpu:a",
            ["gpu3", "gpu0", "gpu1"],
        ),
        ("NodeName=n1 Gres=gpu:3", BY_MINOR[:3]),
        ("NodeName=DEFAULT Gres=gpu:b:1\nNodeName=n1\nNodeName=DEFAULT Gres=gpu:4", ["gpu3"]),
        ("\ufeffClusterName=Big\r\nInclude nodes-%c.conf\r\n", ["gpu1", "gpu2"]),
    ],
)
def test_slurm_conf_orders_the_types_and_cuts_the_list_short(slurm, lines, expected):
    types = "abba"
    slurm.write(
        "gres.conf", "".join(f"Name=gpu Type={types[n]} File=/dev/nvidia{n}\n" for n in range(4))
    )
    slurm.write("nodes-big.conf", "nodename=n[1-4] \\\r\n gres=gpu:a:2\r\n")
    slurm.write("slurm.conf", lines)
    assert slurm.order() == expected


def test_a_node_with_no_line_is_refused_only_where_types_matter(slurm):
    assert slurm.order(node="dynamic") == BY_MINOR
    slurm.write("gres.conf", "Name=gpu Type=a File=/dev/nvidia0\nName=gpu Type=b File=/dev/nvidia1")
    with pytest.raises(ConfigError, match="node dynamic has no line"):
        slurm.order(node="dynamic")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("\nName=gpu File /dev/nvidia0", "gres.conf, line 2: expected Name="),
        ("File=/dev/nvidia0 Name=gpu", "line 1: expected Name="),
        ("Name=gpu File=/dev/nvidia[0-3", "line 1: .*unmatched bracket"),
        ("NodeName=n[2-1] Name=gpu", "line 1: NodeName: '2-1'"),
        ("# GPUs\rName=gpu File=/dev/nvidia[0-3]\r", "its lines end in CR alone"),
        ("Include absent.conf", "cannot read .*absent.conf.*ENOENT"),
        ("Include gres.conf", "include each other"),
        ("Name=gpu File=/dev/nvidia[0-2]", "no File= for some of the node's gpu"),
    ],
)
def test_a_bad_gres_conf_is_named(slurm, text, complaint):
    slurm.write("gres.conf", text)
    with pytest.raises(ConfigError, match=complaint):
        slurm.order()


def test_a_file_is_known_by_its_numbers_not_its_name(slurm):
    dev = slurm.bench.machine.root / "dev"
    (dev / "first").symlink_to("nvidia3")
    slurm.configure("gpu:3", f"Name=gpu File=/dev/first,{dev}/nvidia0,/dev/null")
    assert slurm.order() == ["gpu2", "gpu1", ""]


def test_a_file_with_no_working_device_behind_it_is_the_nodes_fault(slurm):
    slurm.bench.machine.node("nvidia7", 195, 7)
    slurm.configure("gpu:3", "Name=gpu File=/dev/nvidia[0,7,8]")
    assert [device.name for device in slurm.gres().devices("gpu", [0])] == ["gpu1"]
    with pytest.raises(NodeFaultError, match="gpu 1, but no working device is behind /dev/nvidia7"):
        slurm.gres().devices("gpu", [1])
    with pytest.raises(NodeFaultError, match="gpu 2, but /dev/nvidia8 is gone"):
        slurm.gres().devices("gpu", [2])


def test_a_mig_instance_is_told_from_its_siblings_and_its_card(slurm):
    families.mig(slurm.bench.machine, 0, [(1, 0), (1, 1), (2, 0)])
    lines = [
        f"Name=gpu MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap[{caps}]"
        for caps in ("21,22", "12,14")
    ]
    slurm.configure("gpu:2", "\n".join(lines))
    assert slurm.order() == ["gpu1.2", "gpu1.1.1"]
    slurm.configure("gpu:1", GPUS)
    assert slurm.order() == ["gpu1.1+gpu1.1.1+gpu1.2"]


def test_only_gres_that_need_a_lease_need_the_controller(slurm):
    families.adapter(slurm.bench.machine, "0000:19:00.0", "mlx5_0", 0)
    gres = f"{GPUS}Name=nic File=/dev/infiniband/uverbs0\nName=tape File=/dev/null\n"
    slurm.configure("gpu:4,shard:8,nic:1,tape:1,licence:9", gres)
    assert slurm.gres().others() == []
    slurm.bench.configure("[rdma]\nexclusive = true")
    slurm.configure("gpu:4,nic:1,ascend:4", gres + NPUS.replace("npu", "ascend"))
    assert slurm.gres().others() == ["nic", "ascend"]


@pytest.mark.parametrize(
    ("counts", "text", "expected"),
    [
        ("gpu:h100:4", "NodeName=n[1-2] AutoDetect=NVML", BY_BUS),
        ("gpu:4", "AutoDetect=nvidia", BY_MINOR),
        ("gpu:h100:4", "AutoDetect=nvml\nName=gpu Type=h100 File=/dev/nvidia[2,0,3,1]", BY_BUS),
    ],
)
def test_autodetect_sorts_the_gpus(slurm, counts, text, expected):
    slurm.configure(counts, text)
    assert slurm.order() == expected


@pytest.mark.parametrize(
    ("counts", "text", "doubt"),
    [
        ("gpu:4", "AutoDetect=full", "knows of no device"),
        ("gpu:big:4", "AutoDetect=nvml\nName=gpu Type=big File=/dev/nvidia[0-3]", "left for big"),
        ("gpu:5", "AutoDetect=nvml", "none of the 4 is left"),
        ("gpu:4", "AutoDetect=rsmi", "knows of no device"),
    ],
)
def test_an_order_that_cannot_be_known_is_not_guessed(slurm, counts, text, doubt):
    slurm.configure(counts, text)
    with pytest.raises(ConfigError, match=f"{doubt}.*cgdev export gres"):
        slurm.order()
    assert slurm.gres().devices("gpu", []) == []


def test_autodetect_with_a_lost_gpu_is_not_guessed(slurm):
    slurm.configure("gpu:3", "AutoDetect=nvml")
    slurm.order()
    families.unplug(slurm.bench.machine, "0000:3b:00.0")
    with pytest.raises(NodeFaultError, match="gpu1 is missing"):
        slurm.order()


def test_autodetect_puts_mig_instances_last_in_the_releases_that_are_known(slurm):
    for minor in (2, 1):
        families.mig(slurm.bench.machine, minor, [(1, 0), (2, 0)])
    slurm.configure("gpu:1g.10gb:4,gpu:h100:2", "AutoDetect=nvml")
    assert slurm.order() == ["gpu1", "gpu2", "gpu3.1", "gpu3.2", "gpu0.1", "gpu0.2"]
    with pytest.raises(ConfigError, match=r"before 23\.02\.7"):
        slurm.order(release=(23, 2, 6))


def test_autodetect_amd_goes_by_pci_address(slurm):
    families.amd_gpus(slurm.bench.empty_machine(), ["63", "03", "43"])
    slurm.configure("gpu:3", "AutoDetect=amd")
    assert [slot.files[0][-3:] for slot in slurm.gres().slots("gpu")] == ["129", "130", "128"]


@pytest.mark.parametrize(
    ("lines", "shares"),
    [
        ("NodeName=n[1-2] NodeHostname=h[1-2]\nNodeName=test NodeHostname=h9 Port=7", False),
        ("NodeName=n[1-2] NodeHostname=h Port=[7-8]", True),
        ("NodeName=n1 NodeAddr=h\nNodeName=n2 NodeAddr=h Port=7", True),
        ("NodeName=n1\nNodeName=n2 NodeHostname=n1 Port=7", True),
    ],
)
def test_a_host_with_several_slurmd_is_noticed(slurm, lines, shares):
    slurm.write("slurm.conf", lines)
    assert Conf(str(slurm.etc / "slurm.conf"), "n1").shares_host == shares


@pytest.mark.parametrize(
    ("detail", "expected"),
    [
        ("", {}),
        ("gpu:2(IDX:0,3),npu:910b:3(IDX:1-3)", {"gpu": [0, 3], "npu": [1, 2, 3]}),
        ("gpu:1g.5gb:1(IDX:4),gpu:a:1(IDX:0),tmp(CNT:9)", {"gpu": [4, 0], "tmp": []}),
        ("shard:1(IDX:2)", {"gpu": [2]}),
        ("shard:(null):1(0/2,1/2,0/2),tmp:ssd(CNT:1)", {"gpu": [1], "tmp": []}),
        ("npu:x(1/2)\n:1(IDX:3)", {"npu": [3]}),
    ],
)
def test_the_controllers_list_of_gres(detail, expected):
    assert controller.parse(detail) == expected


@pytest.mark.parametrize("detail", ["npu:1", "npu:1(IDX:0) npu:1(IDX:1)", "npu:1(IDX:2-1)"])
def test_a_list_of_gres_that_is_not_understood_is_refused(detail):
    with pytest.raises(ValueError, match=r"not a list of GRES|range"):
        controller.parse(detail)


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "slurm.conf", "wb") as file:
        file.write(b"#")
        file.truncate((64 << 20) + 1)
    with pytest.raises(ConfigError, match="limit of 64 MiB"):
        Conf(file.name, "n1")


READS_CONF = """
import resource, sys
from cgdev.errors import ConfigError
from cgdev.schedulers.slurm.conf import Conf
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
try:
    print(Conf(sys.argv[1], "n1").node_line.values["gres"])
except ConfigError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("piece", "mebibytes", "said"),
    [
        ("#a\n", 60, "gpu:4"),
        ("Include /dev/zero\n", 1, "limit of 64 MiB"),
        ("x", 3, "gpu:4"),
        ("a=b ", 60, "limit of 4 MiB"),
    ],
    ids=["many-lines", "endless", "long-word", "long-line"],
)
def test_no_file_takes_a_gibibyte_or_quadratic_time(tmp_path, piece, mebibytes, said):
    path = tmp_path / "slurm.conf"
    path.write_text(piece * ((mebibytes << 20) // len(piece)) + "\nNodeName=n1 Gres=gpu:4\n")
    assert said in run([sys.executable, "-c", READS_CONF, path], timeout=600).stdout
    path.unlink()
