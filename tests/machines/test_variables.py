"""The variables of AMD, Intel, Gaudi and Neuron jobs, and of host RDMA."""

import fcntl
import os
import struct

import pytest

import cgdev
from cgdev.hardware.providers import neuron
from support import families

SELECTORS = ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"]


def variables(bench, **request):
    return bench.node.grant("j", dry_run=True, **request).env


def seen_by_hip(env, openable):
    """The GPUs that are left when ROCr has filtered, and then HIP."""

    def pick(devices, value):
        return [devices[int(index)] for index in value.split(",") if index]

    rocr = env["ROCR_VISIBLE_DEVICES"]
    devices = openable if rocr is None else pick(openable, rocr)
    hip = env["HIP_VISIBLE_DEVICES"] or env["CUDA_VISIBLE_DEVICES"]
    return pick(devices, hip) if hip and devices else devices


def test_an_amd_job_gets_one_selection_variable(bench):
    families.amd_gpus(bench.empty_machine(), ["63", "43", "03", "26"])
    env = variables(bench, devices="gpu2,gpu3")
    assert [env[name] for name in [*SELECTORS, "GPU_DEVICE_ORDINAL"]] == [None, "0,1", None, None]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["enforce", "audit"])
@pytest.mark.parametrize("names", [None, SELECTORS[:1], SELECTORS[:2]])
@pytest.mark.parametrize("wanted", [["gpu6", "gpu7"], ["gpu1", "gpu5", "gpu7"], ["gpu1"]])
def test_nothing_filters_twice_on_a_mixed_node(bench, mode, names, wanted):
    families.amd_gpus(bench.machine, ["63", "43", "05", "26"])
    bench.configure(f'mode = "{mode}"\n' + (f"[amd]\nvariables = {names}" if names else ""))
    env = variables(bench, devices=wanted)
    held = [name for name in wanted if name >= "gpu4"]
    assert seen_by_hip(env, held if mode == "enforce" else ["gpu4", "gpu5", "gpu6", "gpu7"]) == held
    if "gpu1" in wanted:
        assert env["CUDA_VISIBLE_DEVICES"] == ("0" if mode == "enforce" else "1")


def test_an_mi300a_is_a_gpu_despite_its_class(bench):
    machine = bench.empty_machine()
    families.amd_card(machine, "0001:01:00.0", 0, "1002:74a0", 0x1200)
    families.kfd_agent(machine, "0001:01:00.0", 128)
    (gpu,) = bench.node.devices()
    assert (gpu.kind, gpu.model, gpu.uuid) == ("gpu", "AMD Instinct MI300A", None)


def test_a_count_never_gets_an_amd_gpu_that_cannot_do_the_job(bench):
    machine = bench.empty_machine()
    families.amd_card(machine, "0000:05:00.0", 0, "1002:164e", 0x0300)  # Inside a Ryzen.
    families.kfd_agent(machine, "0000:05:00.0", 128)
    families.amd_card(machine, "0000:43:00.0", 1)
    with pytest.raises(cgdev.NodeFaultError, match="KFD does not list it"):
        variables(bench, gpus=1)


def test_intel_gets_no_mask_when_confined_and_whole_cards_otherwise(bench):
    machine = bench.empty_machine()
    families.intel_gpu(machine, "0000:00:02.0", 0, "46a6")
    families.intel_gpu(machine, "0000:29:00.0", 1)
    families.intel_gpu(machine, "0000:3a:00.0", 2)
    assert [d.pci[5:7] for d in bench.node.devices()] == ["29", "3a", "00"]
    assert variables(bench, devices="gpu1")["ZE_AFFINITY_MASK"] is None
    bench.configure('mode = "audit"')
    env = variables(bench, devices="gpu1")
    assert (env["ZE_AFFINITY_MASK"], env["ZE_FLAT_DEVICE_HIERARCHY"]) == ("1", "COMPOSITE")


def test_gaudi_is_selected_by_module_ids_and_its_adapter_is_no_nic(bench):
    families.gaudis(bench.empty_machine(), [5, 4, 7, 6, 1, 0, 3, 2])
    assert {device.kind for device in bench.node.devices()} == {"npu"}
    assert variables(bench, devices="npu0,npu2")["HABANA_VISIBLE_MODULES"] == "5,7"
    assert variables(bench, npus=4)["HABANA_VISIBLE_MODULES"] == "4,5,6,7"


def test_neuron_counts_cores(bench):
    families.neurons(bench.empty_machine(), 4)
    assert variables(bench, npus=2)["NEURON_RT_VISIBLE_CORES"] is None
    bench.configure('mode = "audit"')
    assert variables(bench, devices="npu1,npu2")["NEURON_RT_VISIBLE_CORES"] == "2-5"


def test_neurons_ioctl_is_sent_as_a_query(monkeypatch):
    def driver(descriptor, command, argument):
        assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
        assert (command, argument) == (2 << 30 | 8 << 16 | ord("N") << 8 | 106, bytes(16))
        return struct.pack("IIIBBxx", 0, 1, 0xA0, 0x1D, 2)

    real = os.open
    monkeypatch.setattr(os, "open", lambda _, flags: real(os.devnull, flags))
    monkeypatch.setattr(fcntl, "ioctl", driver)
    assert neuron._ask(3) == "0001:a0:1d.2"


def test_neuron_addresses_come_from_the_driver_and_then_from_the_record(root_bench, monkeypatch):
    families.neurons(root_bench.empty_machine(), 2)
    assert [device.pci for device in root_bench.node.devices()] == [None, None]
    with monkeypatch.context() as patch:
        patch.setattr(neuron, "_addresses", lambda *_: {0: "0000:10:02.0", 1: "0000:10:01.0"})
        root_bench.node.prepare()
    assert [device.pci for device in root_bench.node.devices()] == ["0000:10:02.0", "0000:10:01.0"]
    families.unplug(root_bench.machine, "0000:10:02.0")
    assert [device.state for device in root_bench.node.devices()] == ["missing", "free"]


@pytest.fixture
def fabric(bench):
    """Two switches, each with a GPU and an adapter; a third adapter is down. And one NPU."""
    machine = bench.empty_machine()
    for numa, bus in enumerate((0x10, 0x80)):
        (gpu, above_gpu), (nic, above_nic), spare = families.switch(machine, bus, 3, numa)
        machine.nvidia_gpu(gpu, numa, numa=numa, below=above_gpu)
        families.adapter(machine, nic, f"mlx5_{1 - numa}", numa, numa=numa, below=above_nic)
    families.adapter(machine, spare[0], "mlx5_10", 2, numa=1, below=spare[1], state="1: DOWN")
    machine.ascend_npus(["0000:c1:00.0"], numa=1)
    return bench


def rdma_variables(bench, **request):
    return {k: v for k, v in variables(bench, **request).items() if k.startswith(("UCX", "NCCL"))}


def test_adapters_are_listed_with_link_layer_state_and_rate(bench):
    machine = bench.empty_machine()
    families.adapter(machine, "0000:10:00.0", "mlx5_0", 0)
    families.adapter(machine, "0000:11:00.0", "roce0", 1, class_id=0x0200, layer="Ethernet")
    families.adapter(
        machine, "0000:12:00.0", "rdmap18s0", 2, ids="1d0f:efa1", class_id=0x0200, layer="Unknown"
    )
    families.omni_path(machine, "0000:13:00.0", 0, 3)
    families.slingshot(machine, "0000:14:00.0", 0)
    machine.pci("0000:15:00.0", "1d0f:ec20", 0x0200, driver="ena")
    devices = bench.json("list")["devices"]
    models = ["ConnectX-6", "ConnectX-6", "AWS EFA", "Omni-Path", "HPE Slingshot"]
    assert [(d["kind"], d["model"]) for d in devices] == [("rdma", model) for model in models]
    ports = [device["details"]["ports"][0] for device in devices]
    layers = ["InfiniBand", "Ethernet", "Unknown", "InfiniBand", "Slingshot"]
    assert [port["link_layer"] for port in ports] == layers
    assert {(port["state"], port["rate"][:10]) for port in ports} == {("ACTIVE", "200 Gb/sec")}
    assert "mlx5_0:1 InfiniBand ACTIVE 200 Gb/sec (4X HDR)" in bench.cgdev("list").stdout


def test_host_rdma_is_off_until_a_job_or_the_site_asks(fabric):
    assert rdma_variables(fabric, devices="gpu1") == {}
    on = {"UCX_NET_DEVICES": "mlx5_0:1", "UCX_TLS": "rc_x,sm,self,cuda_copy,cuda_ipc"}
    assert rdma_variables(fabric, devices="gpu1", rdma=True) == on
    fabric.configure("[rdma]\nenable = true")
    assert rdma_variables(fabric, devices="gpu1") == on
    assert rdma_variables(fabric) == {
        "UCX_NET_DEVICES": "mlx5_1:1,mlx5_0:1",
        "UCX_TLS": "rc_x,sm,self",
    }


def test_host_rdma_and_npus_work_together(fabric):
    expected = {"UCX_NET_DEVICES": "mlx5_0:1", "UCX_TLS": "rc_x,sm,self"}
    assert rdma_variables(fabric, npus=1, rdma=True) == expected


def test_rc_x_is_only_for_adapters_that_have_it(bench):
    families.adapter(bench.machine, "0000:10:00.0", "rdmap16s0", 0, ids="1d0f:efa1", driver="efa")
    assert rdma_variables(bench, gpus=1, rdma=True) == {"UCX_NET_DEVICES": "rdmap16s0:1"}


def test_rc_x_gives_way_when_the_job_picks_an_adapter_that_lacks_it(fabric, monkeypatch):
    families.adapter(
        fabric.machine, "0000:f0:00.0", "bnxt_re0", 5, ids="14e4:1750", driver="bnxt_en"
    )
    assert "UCX_TLS" in rdma_variables(fabric, devices="gpu1", rdma=True)
    monkeypatch.setenv("UCX_NET_DEVICES", "bnxt_re0:1")
    assert rdma_variables(fabric, devices="gpu1", rdma=True) == {"UCX_NET_DEVICES": "bnxt_re0:1"}


def test_the_site_beats_the_job_and_the_job_beats_the_default(fabric, monkeypatch):
    fabric.configure('[rdma.env]\nUCX_TLS = "ud"\nUCX_IB_GID_INDEX = 3')
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_NET_DEVICES", "")
    expected = {"UCX_TLS": "ud", "UCX_IB_GID_INDEX": "3", "UCX_NET_DEVICES": ""}
    assert rdma_variables(fabric, gpus=1, rdma=True) == expected


def test_a_leased_adapter_is_a_nearest_active_one_and_is_named_exactly(fabric):
    fabric.configure("[rdma]\nexclusive = true")
    expected = {"UCX_NET_DEVICES": "mlx5_0:1", "NCCL_IB_HCA": "=mlx5_0:1"}
    assert rdma_variables(fabric, devices="gpu1", nics=1) == expected
    assert rdma_variables(fabric, devices="mlx5_0") == expected
    with pytest.warns(cgdev.CgdevWarning, match="has no adapter"):
        assert rdma_variables(fabric, gpus=1, rdma=True) == {}
    with pytest.raises(cgdev.NodeFaultError, match=r"nic2 \(no port is active\)"):
        variables(fabric, nics=3)


def test_asking_for_shared_adapters_leases_none_and_says_so(fabric):
    plan = fabric.cgdev("grant", "j", "--nics=1", "--dry-run")
    assert ("no accelerator" in plan.stdout, "exclusive = true" in plan.stderr) == (True, True)
    assert (
        "this node has 3" in fabric.cgdev("grant", "j", "--nics=4", "--dry-run", status=65).stderr
    )
