"""Adds each family's files to a stand-in machine, laid out as its driver lays them out."""

import contextlib
import os
import re
import shutil
import subprocess
import threading
import time
from pathlib import Path

CAPS, KFD, HABANALABS, NEURON, HFI1, UCXI = 125, 126, 127, 60, 61, 62
VFIO, VFIO_DEV = 240, 241


def build_dcmi(directory, *flags):
    library, source = directory / "libdcmi.so", Path(__file__).with_name("dcmi.c")
    compiler = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-Wall", "-Werror"]
    subprocess.run([*compiler, *flags, "-o", library, source], check=True)
    return library


def unplug(machine, address):
    link = machine.root / "sys/bus/pci/devices" / address
    shutil.rmtree(link.resolve())
    link.unlink()


def edit_information(machine, address, old, new):
    path = machine.root / f"proc/driver/nvidia/gpus/{address}/information"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def pull_gpu(machine, address):
    unplug(machine, address)
    shutil.rmtree(machine.root / "proc/driver/nvidia/gpus" / address)


def put_gpus(machine, cards):
    """Replace every NVIDIA GPU. `cards` has each one's UUID, by its bus, in the order of minors."""
    for old in list(machine.root.glob("proc/driver/nvidia/gpus/*")):
        pull_gpu(machine, old.name)
    for minor, (bus, uuid) in enumerate(cards.items()):
        machine.nvidia_gpu(f"0000:{bus}:00.0", minor)
        path = machine.root / f"proc/driver/nvidia/gpus/0000:{bus}:00.0/information"
        path.write_text(re.sub(r"GPU-\S+", uuid, path.read_text()))


def fall_off_the_bus(machine, address):
    (machine.root / "sys/bus/pci/devices" / address / "config").write_bytes(b"\xff" * 256)


def hang(path):
    """A read of this file never returns."""
    path.unlink()
    os.mkfifo(path)


@contextlib.contextmanager
def slow(path, seconds=1.5):
    """A read of this file is answered only after a while."""
    text = path.read_text()
    hang(path)

    def answer():
        pipe = os.open(path, os.O_RDWR)
        path.with_name("new").write_text(text)
        path.with_name("new").rename(path)
        os.write(pipe, text.encode())
        time.sleep(0.1)
        os.close(pipe)

    (timer := threading.Timer(seconds, answer)).start()
    try:
        yield
    finally:
        timer.join()


def drm(machine, directory, card, render=None):
    machine.register(226, "drm")
    machine.class_device(directory / "drm", f"dri/card{card}", 226, card)
    (directory / f"drm/card{card}-DP-1").mkdir()
    if render:
        machine.class_device(directory / "drm", f"dri/renderD{render}", 226, render)


def console(machine):
    drm(machine, machine.pci("0000:04:00.0", "1a03:2000", 0x0300, driver="ast"), 0)


def mig(machine, minor, instances):
    """Split the GPU with this minor. `instances` holds (GPU instance, compute instance)."""
    machine.register(CAPS, "nvidia-caps")
    for cap in (1, 2):
        machine.node(f"nvidia-caps/nvidia-cap{cap}", CAPS, cap)
    for gi, ci in instances:
        first = 3 + 135 * minor + 9 * gi
        for path, cap in ((f"gi{gi}", first), (f"gi{gi}/ci{ci}", first + 1 + ci)):
            access = f"DeviceFileMinor: {cap}\nDeviceFileMode: 292\nDeviceFileModify: 1"
            machine.write(f"proc/driver/nvidia/capabilities/gpu{minor}/mig/{path}/access", access)
            machine.node(f"nvidia-caps/nvidia-cap{cap}", CAPS, cap)


def amd_card(machine, address, position, ids="1002:740f", class_id=0x0380, numa=0, spare=0):
    """The card that amdgpu probed at this position, and its `spare` platform nodes."""
    directory = machine.pci(address, ids, class_id, driver="amdgpu", numa=numa)
    first = position * (spare + 1)
    drm(machine, directory, 1 + first, 128 + first)
    for part in range(1, spare + 1):
        platform = machine.root / f"sys/devices/platform/amdgpu_xcp_{position * spare + part - 1}"
        drm(machine, platform, 1 + first + part, 128 + first + part)
    machine.register(KFD, "kfd")
    machine.class_device("sys/class/kfd", "kfd", KFD, 0)
    return directory


def kfd_agent(machine, address, render, part=0, hive=0, unique=0):
    nodes = machine.root / "sys/class/kfd/kfd/topology/nodes"
    machine.write(nodes / "0/properties", "cpu_cores_count 64\nsimd_count 0\ndrm_render_minor 0")
    properties = {
        "simd_count": 152,
        "location_id": int(address[5:7], 16) << 8 | part,
        "domain": int(address[:4], 16),
        "drm_render_minor": render,
        "hive_id": hive,
        "unique_id": unique,
    }
    text = "\n".join(f"{key} {value}" for key, value in properties.items())
    machine.write(nodes / f"{len(list(nodes.iterdir()))}/properties", text)


def amd_gpus(machine, buses):
    for position, bus in enumerate(buses):
        amd_card(machine, f"0000:{bus}:00.0", position)
        kfd_agent(machine, f"0000:{bus}:00.0", 128 + position, unique=0xABC0 + position)


def intel_gpu(machine, address, position, device="0bd5"):
    directory = machine.pci(address, f"8086:{device}", 0x0380, driver="i915")
    drm(machine, directory, 1 + position, 128 + position)


def accel(machine, address, ids, number, class_id=0x1200, driver="qaic"):
    directory = machine.pci(address, ids, class_id, driver=driver)
    machine.register(261, "accel")
    machine.class_device(directory / "accel", f"accel/accel{number}", 261, number)
    return directory


def gaudis(machine, modules):
    machine.register(HABANALABS, "habanalabs")
    for number, module in enumerate(modules):
        address = f"0000:{0xB0 - number:02x}:00.0"
        directory = accel(machine, address, "1da3:1020", number, driver="habanalabs")
        machine.write(directory / "module_id", module)
        machine.class_device("sys/class/accel", f"accel/accel_controlD{number}", HABANALABS, number)
        verbs(machine, directory, f"hbl_{number}", 10 + number)


def neurons(machine, count, device="7164"):
    machine.register(NEURON, "neuron")
    for number in range(count):
        machine.pci(f"0000:10:{number + 1:02x}.0", f"1d0f:{device}", 0x0880, driver="neuron-driver")
        machine.class_device("sys/class/neuron_device", f"neuron{number}", NEURON, number)


def verbs(machine, directory, name, number, state="4: ACTIVE", layer="InfiniBand", rate=200):
    port = directory / "infiniband" / name / "ports/1"
    for file, content in {
        "state": state,
        "link_layer": layer,
        "rate": f"{rate} Gb/sec (4X HDR)",
    }.items():
        machine.write(port / file, content)
    machine.register(231, "infiniband_verbs")
    node = f"infiniband/uverbs{number}"
    machine.class_device(directory / "infiniband_verbs", node, 231, 192 + number)
    machine.write(directory / f"infiniband_verbs/uverbs{number}/ibdev", name)
    machine.class_device("sys/class/misc", "infiniband/rdma_cm", 10, 58)


def adapter(machine, address, name, number, *, ids="15b3:101b", class_id=0x0207, **rest):
    port = {key: rest.pop(key) for key in ("state", "layer", "rate") if key in rest}
    directory = machine.pci(address, ids, class_id, **{"driver": "mlx5_core", **rest})
    verbs(machine, directory, name, number, **port)
    machine.class_device(directory / "infiniband_mad", f"infiniband/umad{number}", 231, number)
    return directory


def soft_roce(machine, name, number):
    virtual = machine.root / "sys/devices/virtual"
    verbs(machine, virtual, name, number, layer="Ethernet", rate=2.5)
    machine.write(virtual / f"infiniband/{name}/node_guid", f"5054:00ff:fe12:345{number}")
    for entry in (f"infiniband/{name}", f"infiniband_verbs/uverbs{number}"):
        link = machine.root / "sys/class" / entry
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(f"../../devices/virtual/{entry}")


def vfio_card(machine, address, ids, group, number, driver="vfio-pci"):
    """`number` counts the functions that VFIO has. A group's minor is not its number."""
    directory = machine.pci(address, ids, 0xFF00, driver=driver)
    members = machine.root / f"sys/kernel/iommu_groups/{group}/devices"
    members.mkdir(parents=True, exist_ok=True)
    (members / address).symlink_to(os.path.relpath(directory, members))
    (directory / "iommu_group").symlink_to(os.path.relpath(members.parent, directory))
    machine.register(VFIO, "vfio")
    machine.register(VFIO_DEV, "vfio-dev")
    machine.node("vfio/vfio", 10, 196)
    if driver == "vfio-pci":
        machine.node(f"vfio/{group}", VFIO, number)
        machine.class_device(directory / "vfio-dev", f"vfio/devices/vfio{number}", VFIO_DEV, number)


def omni_path(machine, address, unit, number):
    adapter(
        machine, address, f"hfi1_{unit}", number, ids="8086:24f0", class_id=0x0208, driver="hfi1"
    )
    machine.register(HFI1, "hfi1")
    machine.class_device("sys/class/hfi1_user", f"hfi1_{unit}", HFI1, unit)


def slingshot(machine, address, number):
    directory = machine.pci(address, "17db:0501", 0x0200, driver="cxi_ss1")
    machine.register(UCXI, "ucxi")
    machine.class_device(directory / "cxi_user", f"cxi{number}", UCXI, number)
    machine.write(directory / f"net/hsn{number}/operstate", "up")
    machine.write(directory / f"net/hsn{number}/speed", 200000)


def switch(machine, bus, ports, numa=0):
    """A root port with a PCI switch. Returns, for each port, a device's address and its bridges."""

    def bridge(address, first, last, below):
        directory = machine.pci(address, "10b5:8796", 0x0604, numa=numa, below=below)
        config = bytearray(64)
        config[0x0E] = 1
        config[0x18:0x1B] = int(address[5:7], 16), first, last
        (directory / "config").write_bytes(config)
        return [*below, address]

    last = bus + 2 + ports
    above = bridge(f"0000:{bus:02x}:01.0", bus + 1, last, [])
    above = bridge(f"0000:{bus + 1:02x}:00.0", bus + 2, last, above)
    return [
        (f"0000:{leaf:02x}:00.0", bridge(f"0000:{bus + 2:02x}:{port:02x}.0", leaf, leaf, above))
        for port, leaf in enumerate(range(bus + 3, last + 1))
    ]
