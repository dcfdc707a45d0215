"""Writes a stand-in machine: the sys/, proc/ and dev/ files that real drivers would make."""

from __future__ import annotations

import os
import stat
import uuid
from collections.abc import Sequence
from pathlib import Path

# These majors are set aside for local use, so no real driver is behind the stand-in device files.
NVIDIA_UVM, DAVINCI, DAVINCI_MANAGER, DEVMM_SVM, HISI_HDC = 120, 121, 122, 123, 124


class Machine:
    """A sysroot with one CPU for each NUMA node. Without root it gets no device files."""

    def __init__(self, root: Path, numa_nodes: int = 2, per_socket: int = 1) -> None:
        self.root = root
        self._drivers = [(1, "mem"), (5, "/dev/tty"), (10, "misc"), (136, "pts")]
        self.register(4, "tty")
        self.write("sys/devices/system/cpu/online", f"0-{numa_nodes - 1}")
        self.write("sys/devices/system/node/online", f"0-{numa_nodes - 1}")
        for node in range(numa_nodes):
            mask = f"{1 << node:08x}"
            socket, core = divmod(node, per_socket)
            package = f"{(1 << per_socket) - 1 << socket * per_socket:08x}"
            for name, content in {
                **dict.fromkeys(("core_siblings", "package_cpus"), package),
                **dict.fromkeys(("thread_siblings", "core_cpus"), mask),
                **{"physical_package_id": socket, "core_id": core},
            }.items():
                self.write(f"sys/devices/system/cpu/cpu{node}/topology/{name}", content)
            self.write(f"sys/devices/system/node/node{node}/cpumap", mask)
            self.write(f"sys/devices/system/node/node{node}/meminfo", f"Node {node} MemTotal: 1 kB")
        (root / "sys/bus/pci/devices").mkdir(parents=True)
        (root / "dev").mkdir()

    def write(self, path: str | Path, content: object) -> None:
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{content}\n")

    def register(self, major: int, driver: str) -> None:
        self._drivers = sorted({*self._drivers, (major, driver)})
        rows = "".join(f"{number:3} {name}\n" for number, name in self._drivers)
        self.write("proc/devices", f"Character devices:\n{rows}\nBlock devices:\n  7 loop")

    def node(self, name: str, major: int, minor: int) -> Path:
        path = self.root / "dev" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if os.geteuid() == 0 and not path.exists():
            os.mknod(path, stat.S_IFCHR, os.makedev(major, minor))
            path.chmod(0o666)
        return path

    def class_device(self, directory: str | Path, name: str, major: int, minor: int) -> Path:
        """A sysfs class device in `directory`, and its file, /dev/`name`."""
        entry = Path(directory, Path(name).name)
        self.write(entry / "dev", f"{major}:{minor}")
        self.write(entry / "uevent", f"MAJOR={major}\nMINOR={minor}\nDEVNAME={name}")
        return self.node(name, major, minor)

    def pci(
        self,
        address: str,
        ids: str,
        class_id: int,
        *,
        numa: int = 0,
        driver: str | None = None,
        subdevice: int = 0,
        below: Sequence[str] = (),
    ) -> Path:
        """A PCI function below these bridges, which must exist. Returns its sysfs directory."""
        vendor, device = ids.split(":")
        host = f"pci{[*below, address][0].rpartition(':')[0]}"
        directory = self.root.joinpath("sys/devices", host, *below, address)
        for name, content in {
            "class": f"0x{class_id:04x}00",
            "vendor": f"0x{vendor}",
            "device": f"0x{device}",
            "subsystem_vendor": f"0x{vendor}",
            "subsystem_device": f"0x{subdevice:04x}",
            "numa_node": numa,
            "local_cpus": f"{1 << numa:08x}",
        }.items():
            self.write(directory / name, content)
        (directory / "config").write_bytes(bytes(64))
        link = self.root / "sys/bus/pci/devices" / address
        link.symlink_to(os.path.relpath(directory, link.parent))
        if driver:
            target = self.root / "sys/bus/pci/drivers" / driver
            target.mkdir(parents=True, exist_ok=True)
            (directory / "driver").symlink_to(os.path.relpath(target, directory))
        return directory

    def nvidia_gpu(
        self,
        address: str,
        minor: int,
        *,
        numa: int = 0,
        model: str = "NVIDIA H100 80GB HBM3",
        below: Sequence[str] = (),
    ) -> Path:
        directory = self.pci(address, "10de:2330", 0x0302, numa=numa, driver="nvidia", below=below)
        facts = {
            "Model": model,
            "GPU UUID": f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, address)}",
            "Bus Location": address,
            "Device Minor": minor,
            "GPU Excluded": "No",
        }
        lines = "\n".join(f"{key}: \t {value}" for key, value in facts.items())
        self.write(f"proc/driver/nvidia/gpus/{address}/information", lines)
        self.register(195, "nvidia")
        self.register(NVIDIA_UVM, "nvidia-uvm")
        self.node(f"nvidia{minor}", 195, minor)
        self.node("nvidiactl", 195, 255)
        self.node("nvidia-uvm", NVIDIA_UVM, 0)
        return directory

    def ascend_npus(
        self, addresses: Sequence[str], device: str = "d802", *, subdevice: int = 0, numa: int = 0
    ) -> None:
        """Chips in the order of their physical ids. An address given twice has two chips."""
        rows = [f"{address[-7:]}  {chip:<6} {chip:<5}" for chip, address in enumerate(addresses)]
        for address in dict.fromkeys(addresses):
            directory = self.pci(
                address,
                f"19e5:{device}",
                0x1200,
                numa=numa,
                driver="devdrv_device_driver",
                subdevice=subdevice,
            )
            table = "\n".join(["bdf      udevid add_id", *rows])
            self.write(directory / "devdrv_sysfs_bdf_to_devid", table)
            self.write(directory / "davinci_dev_num", addresses.count(address))
            self.write(directory / "dev_id", addresses.index(address))
        self.register(DAVINCI, "devdrv-cdev")
        for chip in range(len(addresses)):
            self.class_device("sys/class/devdrv-class", f"davinci{chip}", DAVINCI, chip)
        for major, driver, name in (
            (DAVINCI_MANAGER, "hisi_davinci_intf", "davinci_manager"),
            (DEVMM_SVM, "devmm_svm", "devmm_svm"),
            (HISI_HDC, "hisi_hdc", "hisi_hdc"),
        ):
            self.register(major, driver)
            self.node(name, major, 0)


def sample(root: Path) -> Machine:
    """Four GPUs whose minors are not in PCI order, four NPUs, and two look-alikes."""
    machine = Machine(root)
    machine.pci("0000:03:00.0", "1a03:2000", 0x0300)  # The BMC's console.
    machine.pci("0000:75:00.0", "19e5:a250", 0x1200)  # Kunpeng's ZIP engine.
    for index, (bus, minor) in enumerate({"18": 2, "3b": 0, "86": 3, "af": 1}.items()):
        machine.nvidia_gpu(f"0000:{bus}:00.0", minor, numa=index // 2)
    machine.ascend_npus([f"0000:{bus}:00.0" for bus in ("c1", "01", "c2", "02")], numa=1)
    return machine
