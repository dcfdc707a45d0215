"""What a container gets beside its devices: libraries, sockets, limits, variables and paths."""

import pytest
from bundles import Bundle

import cgdev
from cgdev.demo.machine import DAVINCI
from cgdev.system import processes
from support import families
from support.marks import only_v2

pytestmark = only_v2
VERSION = "580.65.06"


@pytest.mark.parametrize("top", ["", "run/nvidia/driver/"])
def test_every_library_of_the_drivers_version_and_its_sockets(kernel, top):
    machine, directory = kernel.machine, f"{top}usr/lib64"
    machine.write("proc/driver/nvidia/version", f"NVRM version: NVIDIA Kernel Module  {VERSION}")
    stems = ("libcuda", "libnvidia-tileiras", "libnvidia-pkcs11", "libnvoptix", "libGLX_nvidia")
    wanted = [*(f"{stem}.so.{VERSION}" for stem in stems), "libnvidia-nvvm70.so.4"]
    for name in (*wanted, "libc.so.6", "libnvidia-container.so.1.17.0", "libcudart.so.12.4.127"):
        machine.write(f"{directory}/{name}", "")
    (machine.root / directory / "libnvoptix.so.1").symlink_to(f"libnvoptix.so.{VERSION}")
    (machine.root / directory / "libcuda.so.1").symlink_to(f"libcuda.so.{VERSION}")
    if top:
        machine.write("usr/lib64/libcuda.so.535.1", "")
    sockets = [f"/run/nvidia-{name}/socket" for name in ("persistenced", "fabricmanager")]
    for path in sockets:
        machine.write(top + path[1:], "")
    kernel.node.grant("j", gpus=1).oci((bundle := Bundle(kernel.directory)).path)
    libraries = [
        f"/usr/local/nvidia/lib64/{name}" for name in (*wanted, "libnvoptix.so.1", "libcuda.so.1")
    ]
    assert sorted(bundle.mounts) == sorted(libraries + sockets)
    edits = kernel.node.cdi()[0]["containerEdits"]
    assert [mount["containerPath"] for mount in edits["mounts"]] == bundle.mounts
    assert edits["env"] == ["NVIDIA_VISIBLE_DEVICES=void"]


def test_no_library_is_said_aloud(kernel):
    assert "libraries were not found" in kernel.cgdev("export", "cdi").stderr


def test_an_rdma_job_may_lock_memory_unless_its_bundle_says_otherwise(kernel):
    families.adapter(kernel.machine, "0000:60:00.0", "mlx5_0", 0)
    bundle = Bundle(kernel.directory, lambda spec: spec["process"].pop("rlimits"))
    rdma, plain = kernel.node.grant("rdma", rdma=True), kernel.node.grant("plain")
    for _ in range(2):
        rdma.oci(bundle.path)
        (limit,) = bundle.spec["process"]["rlimits"]
        assert (limit["type"], limit["soft"]) == ("RLIMIT_MEMLOCK", limit["hard"])
    # It is the highest that the kernel lets a runtime set.
    task = kernel.prober()
    assert task.ask("limit_memlock", -1 if limit["hard"] == 2**64 - 1 else limit["hard"]) == "ok"
    assert limit["hard"] == 2**64 - 1 or not processes.may_lift_limits()
    plain.oci(bundle.path)
    assert bundle.spec["process"]["rlimits"] == []
    (kernel.directory / "other").mkdir()
    rdma.oci((own := Bundle(kernel.directory / "other")).path)
    assert [limit["soft"] for limit in own.spec["process"]["rlimits"]] == [1024]


@pytest.mark.filterwarnings("ignore:NVIDIA's libraries")
def test_a_vnpu_is_a_davinci_file_in_a_container_and_of_no_use_outside(kernel):
    kernel.machine.node("vdavinci100", DAVINCI, 100)
    with pytest.warns(cgdev.CgdevWarning, match="only in a container"):
        job = kernel.node.grant("j", devices="npu0.0")
    job.oci((bundle := Bundle(kernel.directory)).path)
    assert bundle.nodes["/dev/davinci100"] == (DAVINCI, 100)
    (entry,) = kernel.node.cdi()[1]["devices"][0]["containerEdits"]["deviceNodes"]
    assert (entry["path"], entry["hostPath"][-16:]) == ("/dev/davinci100", "/dev/vdavinci100")
