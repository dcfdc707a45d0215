"""The order of a node's GRES, against the real `slurmd -G`."""

import re
import time

import pytest
from slurm_daemon import Daemon
from slurm_node import GPUS, NVML, SlurmNode

from support import families, slurm_release
from support.marks import only_v2
from support.tools import need_strace

BY_BUS = ["gpu0", "gpu1", "gpu2", "gpu3"]
BY_MINOR = ["gpu1", "gpu3", "gpu0", "gpu2"]
H100 = "nvidia_h100_80gb_hbm3"
FILES = [file for _, file in NVML]
KFD = ["63", "43", "03", "26", "e3", "c3", "83", "a3"]


def amd(bench):
    families.amd_gpus(bench.empty_machine(), KFD)
    return [("mi210", f"/dev/dri/renderD{128 + KFD.index(bus)}") for bus in sorted(KFD)]


def two_types(bench):
    for bus in ("18", "af"):
        families.edit_information(bench.machine, f"0000:{bus}:00.0", "H100 80GB HBM3", "L40S")
    return list(zip(["nvidia_l40s", H100, H100, "nvidia_l40s"], FILES))


def display_card(bench):
    families.edit_information(bench.machine, "0000:3b:00.0", "H100 80GB HBM3", "T400")
    return list(zip([H100, "nvidia_t400", H100, H100], FILES))


def spare_card(bench):
    bench.machine.pci("0000:f0:00.0", "10de:2330", 0x0302, driver="vfio-pci")
    return NVML


def nested(bench):
    (bench.directory / "slurm/gres.d").mkdir()
    (bench.directory / "slurm/gres.d/all.conf").write_text("Include gpus.conf\n")
    (bench.directory / "slurm/gpus.conf").write_text(GPUS)


def outside(bench):
    (bench.directory / "gpus.conf").write_text(GPUS)


def layout(name, counts, gres, order, prepare=lambda bench: NVML):
    return pytest.param(counts, gres, order, prepare, id=name)


LAYOUTS = [
    layout("files", "gpu:4", GPUS, BY_MINOR, lambda bench: None),
    layout("nvml", "gpu:4", "AutoDetect=nvml", BY_BUS),
    layout(
        "rsmi", "gpu:8", "AutoDetect=rsmi", [f"gpu{KFD.index(bus)}" for bus in sorted(KFD)], amd
    ),
    layout("nvml-and-files", "gpu:4", f"AutoDetect=nvml\n{GPUS}", BY_BUS),
    layout("two-types", "gpu:h100:2,gpu:l40s:2", "AutoDetect=nvml", BY_BUS, two_types),
    layout("display", "gpu:h100:3", "AutoDetect=nvml", ["gpu0", "gpu2", "gpu3"], display_card),
    layout("vfio", "gpu:h100:4", "AutoDetect=nvml", BY_BUS, spare_card),
    layout("fewer", "gpu:3", "AutoDetect=nvml", ["gpu0", "gpu1", "gpu3"]),
    layout("dynamic", None, "AutoDetect=nvml", BY_BUS),
    layout("bad-count", "gpu:4,tmp:1.5T", "AutoDetect=nvml", BY_BUS),
    layout("two-modes", "gpu:4", "AutoDetect=nvml,rsmi", BY_BUS),
    layout("nested-include", "gpu:4", "Include gres.d/all.conf", BY_MINOR, nested),
    layout("include-from-outside", "gpu:4", "Include ../gpus.conf", BY_MINOR, outside),
]


@pytest.fixture
def daemon(slurm):
    daemon = Daemon(slurm)
    yield daemon
    daemon.stop()


@pytest.mark.slow
@pytest.mark.parametrize(("counts", "gres", "order", "prepare"), LAYOUTS)
def test_slurmd_and_the_fallback_give_the_same_order(root_bench, counts, gres, order, prepare):
    slurm = SlurmNode(root_bench)
    detected = prepare(root_bench)
    daemon = Daemon(slurm)
    slurm.configure(counts, f"{gres}\n", detected=detected)
    try:
        assert daemon.start(*() if counts else ("-DZ", "--conf", "CPUs=1 Gres=gpu:4")) == ""
    finally:
        daemon.stop()
    assert slurm.order(told=True) == order
    assert slurm.order() == order


@pytest.mark.slow
@only_v2
@pytest.mark.parametrize("plugin", [True, False], ids=["plugin", "scripts"])
def test_slurmd_is_asked_once_for_each_start_so_a_pushed_file_changes_nothing(daemon, plugin):
    daemon.slurm.configure("gpu:4", GPUS)
    daemon.start(plugin=plugin)
    assert daemon.given(0) == "gpu1"
    daemon.slurm.configure("gpu:2", "Name=gpu File=/dev/nvidia[2-3]\n")
    assert (daemon.given(0), daemon.given(3), len(daemon.questions())) == ("gpu1", "gpu2", 1)
    daemon.start(plugin=plugin)
    assert (daemon.given(0), daemon.given(1), len(daemon.questions())) == ("gpu0", "gpu2", 2)


def test_a_gres_that_is_only_a_name_in_grestypes_shares_no_gpu(root_bench):
    slurm = SlurmNode(root_bench)
    daemon = Daemon(slurm)
    daemon.slurm.configure("gpu:4", "AutoDetect=nvml\n", detected=NVML)
    daemon.start(), daemon.stop()
    assert slurm.gres(told=True).names == ["gpu"]


@only_v2
def test_slurmds_word_outranks_the_files(daemon):
    daemon.slurm.configure("gpu:4", "AutoDetect=nvml\n", detected=NVML[::-1])
    daemon.start()
    assert daemon.given(0) == "gpu3"


@only_v2
@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ("echo fatal: no >&2; exit 1", "fatal: no"),
        ("echo Gres Name=gpu Size=1", "does not know"),
        ("true", ""),
    ],
)
def test_where_slurmd_gives_no_answer_the_files_decide(daemon, answer, cause):
    daemon.slurm.configure("gpu:4", GPUS)
    daemon.real.write_text(f"#!/bin/sh\n[ $1 = -G ] || exec echo slurm 24.11.5\n{answer}\n")
    assert cause in daemon.start()
    assert daemon.given(0) == "gpu1"


@only_v2
def test_uuids_outrank_an_index_that_a_lost_gpu_has_left_empty(slurm):
    slurm.configure("gpu:4", "AutoDetect=nvml", detected=NVML)
    uuids = {name: device.uuid for name, device in slurm.bench.devices().items()}
    families.pull_gpu(slurm.bench.machine, "0000:3b:00.0")
    slurm.prolog(7, "2,3", CUDA_VISIBLE_DEVICES=f"{uuids['gpu2']},{uuids['gpu3']}")
    assert slurm.leases() == {"7": ["gpu2", "gpu3"]}
    task = slurm.stepd("job_7/step_0")
    assert slurm.task(slurm.step(7, task, "srun"), task, "3")["CUDA_VISIBLE_DEVICES"] == "1"


@only_v2
def test_a_variable_that_the_owner_can_set_names_no_gpu(slurm):
    slurm.prolog(7, "0", SPANK_X_VISIBLE_DEVICES=slurm.bench.devices()["gpu3"].uuid)
    assert slurm.leases() == {"7": ["gpu1"]}


@only_v2
def test_binding_holds_where_slurm_gives_the_uuids_of_one_type_only(slurm):
    files = "Name=gpu Type=a File=/dev/nvidia0\nName=gpu Type=b File=/dev/nvidia1"
    slurm.configure("gpu:a:1,gpu:b:1", files)
    slurm.allocate("gpu:a:1(IDX:0),gpu:b:1(IDX:1)")
    slurm.prolog(7, "1", CUDA_VISIBLE_DEVICES=slurm.bench.devices()["gpu3"].uuid)
    task = slurm.stepd("job_7/step_0")
    step = slurm.step(7, task, "srun")
    assert [slurm.task(step, task, n)["CUDA_VISIBLE_DEVICES"] for n in "01"] == ["0", "1"]


@only_v2
@pytest.mark.parametrize("plugin", [True, False], ids=["plugin", "scripts"])
def test_slurmd_is_asked_again_after_scontrol_reconfigure(daemon, plugin):
    daemon.slurm.configure("gpu:4", GPUS)
    daemon.start(plugin=plugin)
    assert daemon.given(0) == "gpu1"
    daemon.slurm.configure("gpu:2", "Name=gpu File=/dev/nvidia[2-3]\n")
    daemon.slurm.scontrol.set(configured=str(int(time.time()) + 1))
    assert (daemon.given(0), daemon.given(1), len(daemon.questions())) == ("gpu0", "gpu2", 2)


@only_v2
@pytest.mark.parametrize("flag", ["-F", "-Fbig", "-DF"])
def test_a_dynamic_future_node_is_asked_by_its_mapped_name_and_never_registers(daemon, flag):
    daemon.slurm.configure("gpu:4", "AutoDetect=nvml\n", detected=NVML[::-1])
    assert (daemon.start(flag, node=None), daemon.questions()) == ("", [])
    assert (daemon.given(0), daemon.given(1)) == ("gpu3", "gpu2")
    (words,) = daemon.questions()
    assert words[-2:] == ["-N", "n1"] and not [word for word in words if re.match("-D?F", word)]


def test_slurm_22_05_looks_for_a_nested_include_beside_the_file_that_has_it(root_bench):
    slurm = SlurmNode(root_bench)
    nested(root_bench)
    (slurm.etc / "gpus.conf").rename(slurm.etc / "gres.d/gpus.conf")
    slurm.configure("gpu:4", "Include gres.d/all.conf\n")
    daemon = Daemon(slurm, slurm_release.oldest())
    daemon.start(), daemon.stop()
    assert slurm.order(told=True) == slurm.order() == BY_MINOR


@pytest.mark.parametrize("release", ["chosen", "oldest"])
def test_asking_slurmd_changes_nothing_on_the_node_and_talks_to_no_one(root_bench, release):
    need_strace()
    slurm = SlurmNode(root_bench)
    live, trace = root_bench.directory / "live", root_bench.directory / "trace"
    live.mkdir()
    (live / "n1_7.0").touch()  # A running step's socket.
    settings = f"SlurmdSpoolDir={live}\nSlurmdLogFile={live}/log\n"
    suite = slurm_release.oldest() if release == "oldest" else slurm_release.CHOSEN
    if release == "chosen":
        settings += "AuthType=auth/slurm\nCredType=cred/slurm"
    slurm.configure("gpu:4", GPUS, settings)
    slurm.write("cgroup.conf", "CgroupPlugin=cgroup/v2\n")
    daemon = Daemon(slurm, suite)
    traced = f"exec strace -f -o {trace} -e trace=%file,%network slurmd"
    daemon.inside.write_text(daemon.inside.read_text().replace('exec -a "$NAME" slurmd', traced))
    said = daemon.start()
    daemon.stop()
    changes = r"O_WRONLY|O_RDWR|\b(mkdir|unlink|rename|symlink|chmod|chown)\w*\(|\b(bind|connect)\("
    # Every program may log to syslog, and look a user up through nscd.
    harmless = r'"/dev/(null|tty|log)\b|/nscd/socket'
    calls = [line for line in trace.read_text().splitlines() if re.search(changes, line)]
    assert [call for call in calls if not re.search(harmless, call)] == []
    assert str(live) not in trace.read_text()
    assert (said, slurm.order(told=True)) == ("", BY_MINOR)
