"""Each family, from a sysroot laid out as its driver does it, to the real kernel's refusals."""

import resource

import pytest

import cgdev
from cgdev.demo.machine import DAVINCI
from support import families

NVIDIA = {"nvidiactl", "nvidia-uvm"}
MANAGER = "infiniband/rdma_cm"
FPGA = """
[family.fpga]
pci = ["10EE:5001"]
nodes = ["drm/renderD*", "/dev/xfpga/dma.{pci}"]
shared = ["/dev/xrt"]
variable = "FPGA_DEVICES"
"""


@pytest.fixture(params=["accelerators", "strict"])
def node(kernel, request):
    """Whatever a job must have or must lack is the same under both policies."""
    write = kernel.configure
    kernel.configure = lambda text: write(f'policy = "{request.param}"\n{text}')
    kernel.configure("")
    kernel.empty_machine()
    return kernel


def opens(node, job, **request):
    return node.start(job, **request).opens(node.machine)


def caps(*minors):
    return {f"nvidia-caps/nvidia-cap{minor}" for minor in minors}


def test_nvidia_with_drm_imex_and_nvswitch(node):
    machine = node.machine
    for n in range(2):
        families.drm(machine, machine.nvidia_gpu(f"0000:1{n}:00.0", 1 - n), 1 + n, 128 + n)
    for major, driver, name in (
        (61, "nvidia-caps-imex-channels", "nvidia-caps-imex-channels/channel0"),
        (62, "nvidia-nvswitch", "nvidia-nvswitch0"),
        (63, "nvidia-nvlink", "nvidia-nvlink"),
    ):
        machine.register(major, driver)
        machine.node(name, major, 0)
    assert opens(node, "a", devices="gpu0") == {"nvidia1", "dri/card1", "dri/renderD128", *NVIDIA}


def test_mig_jobs_share_the_card_and_get_their_own_capabilities(node):
    for n in range(2):
        node.machine.nvidia_gpu(f"0000:1{n}:00.0", 1 - n)
    families.mig(node.machine, 1, [(1, 0), (2, 0), (2, 1)])
    assert list(node.devices()) == ["gpu0.1", "gpu0.2", "gpu0.2.1", "gpu1"]
    assert opens(node, "a", devices="gpu0.1") == {"nvidia1", *caps(147, 148), *NVIDIA}
    assert opens(node, "b", devices="gpu0.2.1") == {"nvidia1", *caps(156, 158), *NVIDIA}
    assert opens(node, "c", gpus=1) == {"nvidia0", *NVIDIA}
    with pytest.raises(cgdev.BusyError, match=r"gpu0\.1 is leased to job a"):
        node.node.grant("d", devices="0000:10:00.0")


def test_a_card_that_is_split_under_a_lease_stays_that_jobs(node):
    node.machine.nvidia_gpu("0000:10:00.0", 0)
    node.start("a", gpus=1)
    families.mig(node.machine, 0, [(1, 0)])
    with pytest.raises(cgdev.BusyError, match=r"gpu0\.1 is leased to job a"):
        node.node.grant("b", gpus=1)


def test_amd(node):
    families.amd_gpus(node.machine, ["63", "43"])
    assert opens(node, "a", devices="43:00.0") == {"dri/renderD129", "dri/card2", "kfd"}
    assert opens(node, "b") == set()


def test_one_device_for_each_active_partition_and_no_node_without_an_owner(node):
    for position, bus in enumerate(["05", "27"]):
        address = f"0000:{bus}:00.0"
        card = families.amd_card(node.machine, address, position, "1002:74a1", 0x1200, spare=7)
        node.machine.write(card / "current_compute_partition", "QPX")
        for part in range(4):
            families.kfd_agent(node.machine, address, 128 + 8 * position + part, part, unique=7)
    devices = node.node.devices()
    assert [device.nodes[0].minor for device in devices] == [*range(128, 132), *range(136, 140)]
    assert devices[5].model == "AMD Instinct MI300X QPX"
    assert opens(node, "a", devices="gpu1.1") == {"dri/renderD137", "dri/card10", "kfd"}
    renders = {name for name in opens(node, "b", gpus=7) if "render" in name}
    assert renders == {f"dri/renderD{n}" for n in (128, 129, 130, 131, 136, 138, 139)}


def test_intel(node):
    for n in range(2):
        families.intel_gpu(node.machine, f"0000:2{n}:00.0", n)
    assert opens(node, "a", devices="gpu1") == {"dri/renderD129", "dri/card2"}


def test_gaudi_with_its_control_and_verbs_nodes_beside_a_shared_adapter(node):
    families.gaudis(node.machine, [1, 0])
    families.adapter(node.machine, "0000:10:00.0", "mlx5_0", 0)
    shared = {"infiniband/uverbs0", MANAGER}
    own = {"accel/accel1", "accel/accel_controlD1", "infiniband/uverbs11"}
    assert opens(node, "a", devices="npu1") - {"infiniband/umad0"} == own | shared
    assert opens(node, "b") - {"infiniband/umad0"} == shared


def test_the_other_accel_devices(node):
    families.accel(node.machine, "0000:00:0b.0", "8086:7d1d", 2, driver="intel_vpu")
    families.accel(node.machine, "0000:c6:00.1", "1022:17f0", 0, 0x1180, driver="amdxdna")
    families.accel(node.machine, "0000:d0:00.0", "17cb:a100", 1)
    families.accel(node.machine, "0000:e0:00.0", "1234:5678", 3, driver="unheard_of")
    assert [d.vendor for d in node.node.devices()] == ["intel", "amd", "qualcomm", "1234"]
    for index, number in enumerate([2, 0, 1, 3]):
        assert opens(node, f"j{index}", devices=f"npu{index}") == {f"accel/accel{number}"}


def test_neuron(node):
    families.neurons(node.machine, 4)
    assert opens(node, "a", devices="npu1") == {"neuron1"}
    assert opens(node, "b", npus=2) == {"neuron2", "neuron3"}


def test_a_vnpu_is_refused_to_all_but_its_owner(node):
    node.machine.ascend_npus(["0000:01:00.0", "0000:02:00.0"])
    for minor in (116, 117):
        node.machine.node(f"vdavinci{minor}", DAVINCI, minor)
    shared = {"davinci_manager", "devmm_svm", "hisi_hdc"}
    assert opens(node, "a", npus=1) == {"davinci0", *shared}
    assert opens(node, "b", devices="npu1.1") == {"vdavinci117", *shared}


@pytest.mark.filterwarnings("ignore::cgdev.CgdevWarning")
def test_the_sites_list_cannot_open_a_split_card_or_a_spare_partition(node):
    machine = node.machine
    machine.ascend_npus(["0000:01:00.0"])
    machine.node("vdavinci100", DAVINCI, 100)
    families.drm(machine, machine.nvidia_gpu("0000:10:00.0", 0), 20, 150)
    families.mig(machine, 0, [(1, 0)])
    families.amd_card(machine, "0000:43:00.0", 0, spare=7)
    node.configure('allow = ["/dev/davinci*", "/dev/dri/*"]')
    assert opens(node, "a") - {"devmm_svm", "hisi_hdc"} == {"davinci_manager"}


def test_a_family_that_the_site_describes(node):
    node.configure(FPGA)
    machine = node.machine
    machine.node("xrt", 63, 0)
    for n in range(2):
        families.drm(machine, machine.pci(f"0000:3{n}:00.1", "10ee:5001", 0x1200), n, 129 - n)
        machine.node(f"xfpga/dma.0000:3{n}:00.1", 62, n)
    job = node.start("a", devices="fpga1")
    assert job.opens(machine) == {"dri/renderD128", "xfpga/dma.0000:31:00.1", "xrt"}
    assert job.job.env["FPGA_DEVICES"] == "0"


def test_a_pattern_that_gives_two_cards_one_node_makes_both_unusable(node):
    node.configure('[family.fpga]\npci = ["10ee:5001"]\nnodes = ["/dev/xdma*"]')
    for n in range(2):
        node.machine.pci(f"0000:3{n}:00.1", "10ee:5001", 0x1200)
        node.machine.node(f"xdma{n}", 62, n)
    assert all("several cards" in device.reason for device in node.node.devices())
    assert opens(node, "a") == set()


TPU = '[family.tpu]\npci = ["1ae0:0063"]\nkind = "npu"\nnodes = ["iommu_group"]\nvariable = "TPUS"'


def vfio(group, *functions):
    return {"vfio/vfio", f"vfio/{group}", *(f"vfio/devices/vfio{n}" for n in functions)}


def test_the_cards_of_one_iommu_group_are_leased_together(node):
    node.configure(TPU)
    for number, group in enumerate((31, 7, 31)):
        families.vfio_card(node.machine, f"0000:3{number}:00.0", "1ae0:0063", group, number)
    families.vfio_card(node.machine, "0000:31:00.1", "1234:0001", 7, 3)
    assert [device.model for device in node.node.devices()] == ["2 x 1ae0:0063", "1ae0:0063"]
    pair = node.start("a", devices="32:00.0")
    assert (pair.opens(node.machine), pair.job.env["TPUS"]) == (vfio(31, 0, 2), "0,1")
    assert opens(node, "b", npus=1) == vfio(7, 1, 3)
    assert opens(node, "c") <= {"vfio/vfio"}
    with pytest.raises(cgdev.BusyError, match="tpu0 is leased to job a"):
        node.node.grant("d", devices="30:00.0")


@pytest.mark.parametrize("loss", [families.unplug, families.fall_off_the_bus])
def test_a_group_is_unusable_without_its_second_card(root_bench, loss):
    root_bench.configure(TPU)
    machine = root_bench.empty_machine()
    for number in range(2):
        families.vfio_card(machine, f"0000:3{number}:00.0", "1ae0:0063", 7, number)
    root_bench.node.prepare()
    loss(machine, "0000:31:00.0")
    with pytest.raises(cgdev.NodeFaultError, match=r"is gone|fallen off"):
        root_bench.planned(npus=1)


def test_the_vfio_group_of_an_ordinary_device_stays_open_and_a_card_bound_later_does_not(kernel):
    kernel.configure(TPU)
    machine = kernel.empty_machine()
    families.vfio_card(machine, "0000:30:00.0", "1ae0:0063", 5, 0, driver=None)
    families.vfio_card(machine, "0000:40:00.0", "8086:1572", 6, 1)
    assert (
        kernel.devices()["tpu0"].reason == "0000:30:00.0 is bound to no driver; it needs vfio-pci"
    )
    job = kernel.start("a")
    machine.node("vfio/5", families.VFIO, 0)
    assert job.opens(machine) == vfio(6, 1)


@pytest.mark.parametrize("first", ["/dev/soc{index}", "/dev/soc*[0-9]"])
def test_a_family_with_no_pci_function(node, first):
    node.configure(f'[family.soc]\nkind = "gpu"\nnodes = ["{first}", "/dev/ctl/{{index}}"]')
    node.machine.node("soc2-debug", 62, 99)
    for number in (10, 2):
        node.machine.node(f"soc{number}", 62, number)
        node.machine.node(f"ctl/{number}", 63, number)
    assert [(d.name, d.pci) for d in node.node.devices()] == [("soc0", None), ("soc1", None)]
    assert opens(node, "a", gpus=1) == {"soc2", "ctl/2"}
    assert opens(node, "b") == set()
    (node.machine.root / "dev/soc2").unlink()
    assert [device.state for device in node.node.devices()] == ["missing", "free"]
    assert opens(node, "c", devices="soc1") == {"soc10", "ctl/10"}


def test_soft_roce_is_shared_or_leased_as_any_adapter(node):
    families.soft_roce(node.machine, "rxe0", 1)
    families.soft_roce(node.machine, "rxe1", 0)
    assert opens(node, "a") == {"infiniband/uverbs0", "infiniband/uverbs1", MANAGER}
    node.configure("[rdma]\nexclusive = true")
    job = node.start("b", devices="rxe0")
    assert job.opens(node.machine) == {"infiniband/uverbs1", MANAGER}
    assert job.job.env["UCX_NET_DEVICES"] == "rxe0:1"
    assert opens(node, "c") == {MANAGER}
    assert node.levels() == {"nic0": ("healthy",), "nic1": ("healthy",)}


def three_fabrics(machine):
    families.adapter(machine, "0000:10:00.0", "mlx5_1", 0)
    families.adapter(machine, "0000:11:00.0", "mlx5_0", 1)
    families.omni_path(machine, "0000:12:00.0", 0, 2)
    families.slingshot(machine, "0000:13:00.0", 0)


def test_adapters_are_shared_by_default(node):
    three_fabrics(node.machine)
    everything = {*(f"infiniband/uverbs{n}" for n in range(3)), "hfi1_0", "cxi0", MANAGER}
    assert opens(node, "a") >= everything <= opens(node, "b")


def test_a_leased_adapter_is_one_jobs_and_its_variables_name_only_it(node):
    three_fabrics(node.machine)
    node.configure("[rdma]\nexclusive = true")
    job = node.start("a", devices="nic1")
    assert job.opens(node.machine) == {"infiniband/uverbs1", MANAGER}
    assert (job.job.env["NCCL_IB_HCA"], job.job.env["UCX_NET_DEVICES"]) == ("=mlx5_0:1", "mlx5_0:1")
    others = {"infiniband/uverbs0", "infiniband/uverbs2", "hfi1_0", "cxi0", MANAGER}
    assert opens(node, "b", nics=3) == others
    assert opens(node, "c") == {MANAGER}
    with pytest.raises(cgdev.BusyError, match="nic1 is leased to job a"):
        node.node.grant("d", nics=1)


def test_host_rdma_raises_the_locked_memory_limit_before_root_is_dropped(kernel):
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]

    def limit(*request):
        done = kernel.cgdev(
            *("run", *request, "--user=nobody", "--", "sh", "-c", "ulimit -l"),
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, (16384, hard)),
        )
        return done.stdout.strip(), "locked-memory" in done.stderr

    assert limit() == ("16", False)
    # Root in a container may lack the right to raise a hard limit. Then it warns.
    assert limit("--rdma") in [("unlimited", False), (str(hard >> 10), True)]
