"""cgdev export gres, and cgdev setup slurm."""

import os
import re

import pytest
from slurm_node import SlurmNode

from support import families
from support.bench import CGDEV, run
from support.tools import need_compiler

FILES = {"cgdev.so", "cgdev-job-gres", "cgdev.conf", "cgdev-prolog", "cgdev-epilog"}
FILES |= {"cgdev-resume"}


@pytest.fixture
def headers():
    need_compiler("slurm/spank.h")


def exported(bench):
    text = bench.cgdev("export", "gres").stdout
    lines = [line.partition("  #")[0] for line in text.splitlines() if line.startswith("Name=")]
    return text, lines


def test_the_sample_machine(bench):
    text, lines = exported(bench)
    assert lines[:4] == [
        f"Name=gpu Type=nvidia_h100_80gb_hbm3 File=/dev/nvidia{minor} Cores={core} "
        "Flags=nvidia_gpu_env"
        for minor, core in ((2, 0), (0, 0), (3, 1), (1, 1))
    ]
    assert re.fullmatch(r"Name=npu Type=(\w+) File=/dev/davinci3 Cores=1", lines[7])
    assert "GresTypes=gpu,npu\n" in text
    assert re.search(r" Gres=gpu:nvidia_h100_80gb_hbm3:4,npu:\w+:4\n", text)


def test_every_line_of_a_mixed_machine_leads_back_to_its_device(root_bench):
    machine = root_bench.machine
    families.mig(machine, 0, [(1, 0), (2, 0)])
    families.amd_gpus(machine, ["d1"])
    families.gaudis(machine, [0])
    families.adapter(machine, "0000:19:00.0", "mlx5_0", 0)
    root_bench.configure("[rdma]\nexclusive = true")
    text, lines = exported(root_bench)
    slurm = SlurmNode(root_bench)
    slurm.configure(re.search(r" Gres=(\S+)", text)[1], text)
    order = [device for name in slurm.gres().names for device in slurm.order(name)]
    assert order == re.findall(r"(?m)^Name=.*# (\S+)$", text)
    assert sorted(order) == sorted(root_bench.devices())
    flags = {line.rpartition(" ")[2] for line in lines if line.startswith("Name=gpu")}
    assert "GresTypes=gpu,nic,npu\n" in text
    assert flags == {"Flags=amd_gpu_env,nvidia_gpu_env"}


def test_shared_adapters_and_broken_cards_are_only_comments(bench):
    families.adapter(bench.machine, "0000:19:00.0", "mlx5_0", 0)
    bench.machine.pci("0000:f0:00.0", "10de:2330", 0x0302)
    text, lines = exported(bench)
    assert len(lines) == 8 and "nic" not in text.splitlines()[2]
    assert "\n# Name=nic Type=connectx-6 File=/dev/infiniband/uverbs0 Cores=0" in text
    assert "\n# gpu4 is unusable: no driver is bound" in text


def test_an_offline_device_is_only_a_comment_with_its_reason(root_bench):
    root_bench.node.offline("gpu1", reason="fan, ticket 12")
    text, lines = exported(root_bench)
    assert len(lines) == 7 and "/dev/nvidia0" not in text and "h100_80gb_hbm3:3," in text
    assert re.search(r"\n# gpu1 is offline: .*fan, ticket 12", text)


def test_cores_are_counted_as_slurm_does_and_cover_whole_sockets(bench):
    """Two sockets of two NUMA nodes and four cores, whose CPUs Linux numbers by turns."""
    machine = bench.empty_machine(numa_nodes=4)
    machine.write("sys/devices/system/cpu/online", "0-15")
    for cpu in range(16):
        place = f"sys/devices/system/cpu/cpu{cpu}/topology"
        machine.write(f"{place}/physical_package_id", cpu % 2)
        machine.write(f"{place}/core_id", cpu % 8 // 2)
        for name in ("thread_siblings", "core_cpus"):
            machine.write(f"{place}/{name}", f"{0x101 << cpu % 8:08x}")
        for name in ("core_siblings", "package_cpus"):
            machine.write(f"{place}/{name}", f"{0x5555 << cpu % 2:08x}")
    for node, mask in enumerate((0x0505, 0x5050, 0x0A0A, 0xA0A0)):
        machine.write(f"sys/devices/system/node/node{node}/cpumap", f"{mask:08x}")
    for minor, mask in enumerate((0x5050, 0x0A0A, 0xFFFF)):
        directory = machine.nvidia_gpu(f"0000:1{minor}:00.0", minor)
        machine.write(directory / "numa_node", (1, 2, -1)[minor])
        machine.write(directory / "local_cpus", f"{mask:08x}")
    cores = [re.findall(r"Cores=(\S+)", line) for line in exported(bench)[1]]
    assert cores == [["0-3"], ["4-7"], []]


def test_a_machine_with_no_device_exports_no_line(bench):
    bench.empty_machine()
    assert exported(bench) == ("# This node has no device for Slurm to hand out.\n", [])


def test_install_twice_and_remove(root_bench, headers):
    hooks = root_bench.directory / "hooks"
    hooks.mkdir()
    (hooks / "prolog").write_text("the site's own")
    strict = {**os.environ, "CFLAGS": "-Werror"}
    for _ in range(2):
        said = root_bench.cgdev("setup", "slurm", "--install", hooks, env=strict).stdout
    assert {path.name for path in hooks.iterdir()} == {*FILES, "prolog"}
    assert f"include {hooks}/cgdev.conf" in said
    assert (hooks / "cgdev.conf").read_text().endswith(f"\nrequired {hooks}/cgdev.so\n")
    version = run([hooks / "cgdev-job-gres", "--version"]).stdout
    assert re.fullmatch(r"slurm \d\d\.\d\d\.\d+\n", version)
    root_bench.cgdev("setup", "slurm", "--remove", hooks)
    assert [path.name for path in hooks.iterdir()] == ["prolog"]


def test_odd_options_reach_the_plugin_and_the_scripts_as_they_are(root_bench, headers):
    root_bench.state = root_bench.directory / 'it\'s "$(x)" \\1 ??/ é*/\n@MARK@'
    slurm = SlurmNode(root_bench)
    root_bench.cgdev("setup", "slurm", "--install", slurm.etc)
    option = os.fsencode(f"--state-dir={root_bench.state}\0")
    assert option in (slurm.etc / "cgdev.so").read_bytes()
    env = slurm.env(SLURM_JOB_GPUS="3")
    del env["PATH"]
    run([slurm.etc / "cgdev-prolog"], env=env)
    assert slurm.leases() == {"7": ["gpu2"]}
    run([slurm.etc / "cgdev-epilog"], env=env)
    assert slurm.leases() == {}


@pytest.mark.parametrize(
    ("env", "complaint"),
    [({"CC": "/absent/cc"}, "cannot run /absent/cc"), ({"CFLAGS": "-nostdinc"}, "cannot compile")],
)
def test_without_a_compiler_or_headers_nothing_is_installed(root_bench, headers, env, complaint):
    hooks = root_bench.directory / "hooks"
    hooks.mkdir()
    env = {**os.environ, **env}
    said = root_bench.cgdev("setup", "slurm", "--install", hooks, env=env, status=69).stderr
    assert complaint in said and "libslurm-dev" in said
    assert list(hooks.iterdir()) == []
    assert "hook slurm prolog\n" in root_bench.cgdev("setup", "slurm", env=env).stdout


def test_a_directory_that_plugstack_conf_cannot_name_is_refused(tmp_path):
    said = run([*CGDEV, "setup", "slurm", "--install", tmp_path / "a b"], 65).stderr
    assert "plugstack.conf cannot name" in said
