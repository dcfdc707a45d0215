"""`cgdev list` and `cgdev topo`."""

import os
import pty
import subprocess

from support import families
from support.bench import CGDEV, run
from support.marks import only_v2


def rows(text):
    return [line.split() for line in text.splitlines()]


def on_a_terminal(command, **variables):
    leader, follower = pty.openpty()
    environment = {"TERM": "xterm", "LANG": "C.UTF-8", "COLUMNS": "20", **variables}
    subprocess.run(command, stdout=follower, env=environment, check=True)
    os.close(follower)
    shown = os.read(leader, 1 << 16).decode()
    os.close(leader)
    return shown


@only_v2
def test_every_numbering_has_a_column(kernel):
    kernel.node.grant("7", devices="gpu3,gpu1,npu2", user="alice")
    shown = kernel.cgdev("list", "-o", "name,pci,minor,vendor-index,job_index,job,user").stdout
    assert rows(shown)[:5] == [
        ["NAME", "PCI", "MINOR", "VENDOR-INDEX", "JOB-INDEX", "JOBS", "USERS"],
        ["gpu0", "0000:18:00.0", "2", "0", "-", "-", "-"],
        ["gpu1", "0000:3b:00.0", "0", "1", "0", "7", "alice"],
        ["gpu2", "0000:86:00.0", "3", "2", "-", "-", "-"],
        ["gpu3", "0000:af:00.0", "1", "3", "1", "7", "alice"],
    ]
    assert rows(shown)[7][3:] == ["2", "0", "7", "alice"]
    assert rows(kernel.cgdev("list", "-o+uuid").stdout)[0][-3:] == ["USERS", "MODEL", "UUID"]
    assert "no column 'SIZE'; there are NAME" in kernel.cgdev("list", "-o", "size", status=2).stderr


@only_v2
def test_partitions_are_children_and_only_a_terminal_gets_colour(kernel):
    families.mig(kernel.machine, 2, [(1, 0), (2, 0)])
    kernel.node.grant("[red]x", devices="gpu0.2")
    command = kernel.command("list", "-o", "name,state,jobs,model")
    assert [line[:25] for line in run(command).stdout.splitlines()[:5]] == [
        "NAME      STATE   JOBS   ",
        "gpu0      -       -      ",
        "  gpu0.1  free    -      ",
        "  gpu0.2  leased  [red]x ",
        "gpu1      free    -      ",
    ]
    coloured = "└─gpu0.2  \x1b[36mleased\x1b[0m  [red]x  NVIDIA H100 80GB HBM3 MIG\r\n"
    assert coloured in on_a_terminal(command)
    assert "\x1b[3" not in on_a_terminal(command, NO_COLOR="1")


def test_topo_shows_each_kind_of_link_and_the_tree(bench):
    machine = bench.empty_machine()
    (first, above), (second, below) = families.switch(machine, 0x20, 2)
    machine.nvidia_gpu(first, 0, below=above)
    machine.nvidia_gpu("0000:40:00.0", 1)
    machine.nvidia_gpu("0000:80:00.0", 2, numa=1)
    families.adapter(machine, second, "mlx5_0", 0, below=below)
    matrix, legend, tree, _ = bench.cgdev("topo").stdout.split("\n\n")
    assert rows(matrix) == [
        ["NAME", "gpu0", "gpu1", "gpu2", "nic0"],
        ["gpu0", "X", "NODE", "SYS", "PIX"],
        ["gpu1", "NODE", "X", "SYS", "NODE"],
        ["gpu2", "SYS", "SYS", "X", "SYS"],
    ]
    assert [row[0] for row in rows(legend)] == ["PIX", "NODE", "SYS"]
    assert tree.splitlines()[:6] == [
        "NUMA 0",
        "|-pci0000:20",
        "| `-0000:20:01.0",
        "|   `-0000:21:00.0",
        "|     |-0000:22:00.0",
        "|     | `-0000:23:00.0  gpu0  NVIDIA H100 80GB HBM3",
    ]


def test_topo_with_nvlink_and_without(samples):
    shown = run([*CGDEV, "topo", "--topology", samples / "topologies/dgx2-16xv100.xml"]).stdout
    assert rows(shown)[1][1:17] == ["X", *["HIVE"] * 7, *["SYS"] * 8]
    shown = run([*CGDEV, "topo", "--topology", samples / "topologies/aws-p4d-8xa100.xml"]).stdout
    assert rows(shown)[1][1:9] == ["X", "PHB", "NODE", "NODE", *["SYS"] * 4]
