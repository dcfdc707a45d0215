"""RDMA adapters: InfiniBand, RoCE, EFA, Omni-Path and Slingshot. All jobs share them by default."""

from __future__ import annotations

from cgdev.hardware.providers.base import INFINIBAND_MAJOR, Provider, ScanInput, verbs_files
from cgdev.hardware.sysroot import Sysroot
from cgdev.model.devices import Device, DeviceNode, PciFunction

# InfiniBand, fabric, and InfiniBand's older class. RoCE and EFA have Ethernet's.
FABRIC_CLASSES = (0x0207, 0x0208, 0x0C06)
VENDORS = {
    0x15B3: "mellanox",
    0x1D0F: "amazon",
    0x8086: "intel",
    0x434E: "cornelis",
    0x17DB: "hpe",
    0x1590: "hpe",
    0x14E4: "broadcom",
    0x19E5: "huawei",
}
# These are RDMA adapters whether or not their driver is loaded.
FABRIC_MODELS = {
    **{(0x1D0F, device): "AWS EFA" for device in range(0xEFA0, 0xEFA5)},
    **dict.fromkeys([(0x8086, 0x24F0), (0x8086, 0x24F1), (0x434E, 0x0001)], "Omni-Path"),
    **dict.fromkeys([(0x17DB, 0x0501), (0x1590, 0x0371), (0x1590, 0x0372)], "HPE Slingshot"),
}
CONNECTX = {
    0x1003: "3",
    0x1013: "4",
    0x1015: "4 Lx",
    0x1017: "5",
    0x1019: "5 Ex",
    0x101B: "6",
    0x101D: "6 Dx",
    0x101F: "6 Lx",
    0x1021: "7",
    0x1023: "8",
    **dict.fromkeys((0x1014, 0x1016, 0x1018, 0x101A, 0x101C, 0x101E), "VF"),
}


class Rdma(Provider):
    family = vendor = "rdma"
    kind = "rdma"
    drivers = ("infiniband_verbs", "infiniband_mad", "hfi1", "ucxi")
    fixed_majors = (INFINIBAND_MAJOR,)

    def claims(self, function: PciFunction, root: Sysroot | None) -> bool:
        if (
            function.class_id in FABRIC_CLASSES
            or (function.vendor, function.device) in FABRIC_MODELS
        ):
            return True
        if root is None or function.class_id >> 8 != 0x02:
            return bool(function.verbs)
        names = ("infiniband", "infiniband_verbs")
        return any(root.exists(f"{function.directory}/{name}") for name in names)

    def describe(self, function: PciFunction) -> Device:
        device = super().describe(function)
        model = FABRIC_MODELS.get((function.vendor, function.device), device.model)
        if function.vendor == 0x15B3 and function.device in CONNECTX:
            model = f"ConnectX-{CONNECTX[function.device]}"
        return device._replace(
            vendor=VENDORS.get(function.vendor, f"{function.vendor:04x}"),
            model=model,
            exclusive=self.config.rdma_exclusive,
            details={"interface": function.verbs[0], "verbs": True} if function.verbs else {},
        )

    def discover(self, scan: ScanInput) -> list[Device]:
        return [self._adapter(scan, function) for function in scan.functions]

    def _adapter(self, scan: ScanInput, function: PciFunction) -> Device:
        root, directory = scan.root, function.directory
        device = self.describe(function)
        verbs = root.names(f"{directory}/infiniband")
        nodes = verbs_files(root, directory)
        if verbs:
            name = verbs[0]
            place = f"{directory}/infiniband/{name}/ports"
            ports = [_port(root, place, port, scan.thorough) for port in root.numbered(place)]
            # Omni-Path's own file has no PCI parent. It is found by name, unless udev renamed that.
            own = name.startswith("hfi1_") and root.class_file(
                f"/sys/class/hfi1_user/{name}", "/dev"
            )
            nodes += [own] if own else []
        else:
            nodes += root.class_files(f"{directory}/cxi_user", "/dev", "cxi")
            name = nodes[0].path.rpartition("/")[2] if nodes else ""
            links = root.names(f"{directory}/net")[:1]
            ports = [_slingshot_port(root, f"{directory}/net/{link}") for link in links]
        driver = root.driver(directory)
        if name:
            details = {"interface": name, "verbs": bool(verbs), "driver": driver, "ports": ports}
            device = device._replace(details=details)
        if not nodes:
            missing = "no driver is bound" if driver is None else "it has no device file"
            return device.unusable(f"{missing}; is ib_uverbs loaded?" if verbs else missing)
        return device._replace(nodes=tuple(nodes))

    def withheld_majors(self, root: Sysroot, present: bool) -> set[int]:
        return super().withheld_majors(root, present) if self.config.rdma_exclusive else set()

    def control_files(self, root: Sysroot) -> list[DeviceNode]:
        manager = root.class_file("/sys/class/misc/rdma_cm", "/dev/infiniband")
        manager = manager or root.node("/dev/infiniband/rdma_cm")
        nodes = [manager] if manager else []
        if not self.config.rdma_exclusive:
            nodes += root.class_files("/sys/class/hfi1_user", "/dev", "hfi1_")
        return nodes

    def ucx_transports(self, device: Device) -> tuple[str, ...]:
        # rc_x drives mlx5 hardware directly. udev can rename the interface, but not the driver.
        name = device.details.get("driver") or device.details.get("interface", "")
        return ("rc_x",) if name.startswith("mlx5") else ()


def _port(root: Sysroot, directory: str, port: int, with_rate: bool) -> dict[str, object]:
    return {
        "port": port,
        "link_layer": _attribute(root, f"{directory}/{port}/link_layer"),
        "state": (_attribute(root, f"{directory}/{port}/state") or "UNKNOWN").split()[-1],
        # Each read is a call to the adapter's firmware, and no job's start depends on the rate.
        "rate": _attribute(root, f"{directory}/{port}/rate") if with_rate else None,
    }


def _slingshot_port(root: Sysroot, link: str) -> dict[str, object]:
    speed = _attribute(root, f"{link}/speed") or ""
    return {
        "port": 1,
        "link_layer": "Slingshot",
        "state": "ACTIVE" if _attribute(root, f"{link}/operstate") == "up" else "DOWN",
        "rate": f"{int(speed) / 1000:g} Gb/sec" if speed.isdecimal() else None,
    }


def _attribute(root: Sysroot, path: str) -> str | None:
    try:
        return root.text(path)
    except OSError:
        return None  # Drivers answer EINVAL for the rate of a link that is down.
