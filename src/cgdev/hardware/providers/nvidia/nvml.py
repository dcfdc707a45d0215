"""Adds the names that procfs lacks, through NVML. Without NVML the devices work unnamed."""

import importlib.util
from contextlib import suppress
from typing import Any

from cgdev.errors import NodeFaultError, warn
from cgdev.hardware.sysroot import Sysroot
from cgdev.model.devices import Device

SECONDS = 10


def is_installed() -> bool:
    """It also imports the bindings, which must come before a fork. They load no library yet."""
    if importlib.util.find_spec("pynvml") is None:
        return False
    with suppress(Exception):  # The child meets it again, and reports it.
        import pynvml  # noqa: F401
    return True


def with_names(root: Sysroot, devices: list[Device]) -> list[Device]:
    if not root.can_ask("NVML", is_installed()):
        return devices
    addresses = list(dict.fromkeys(d.pci for d in devices if d.pci and d.working and not d.uuid))
    try:
        names = root.ask("NVML", lambda: _ask(addresses), SECONDS)
    except NodeFaultError as error:
        warn(f"some GPUs are listed without a UUID or a MIG profile: {error}")
        return devices
    return [device._replace(**names.get(device.id, {})) for device in devices]


def _ask(addresses: list[str]) -> dict[str, dict[str, str]]:
    import pynvml as nvml

    try:
        nvml.nvmlInit()
    except (nvml.NVMLError_LibraryNotFound, nvml.NVMLError_DriverNotLoaded):
        return {}
    names = {}
    for address in addresses:
        # A card that fails, or that the caller's cgroup hides, costs only its own names.
        try:
            card = nvml.nvmlDeviceGetHandleByPciBusId(address.encode())
            names[address] = {"uuid": _text(nvml.nvmlDeviceGetUUID(card))}
            slots = nvml.nvmlDeviceGetMaxMigDeviceCount(card)
        except nvml.NVMLError:
            continue
        for slot in range(slots):
            with suppress(nvml.NVMLError):  # The slot is empty.
                instance = nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot)
                gi = nvml.nvmlDeviceGetGpuInstanceId(instance)
                ci = nvml.nvmlDeviceGetComputeInstanceId(instance)
                names[f"{address}/gi{gi}/ci{ci}"] = {
                    "uuid": _text(nvml.nvmlDeviceGetUUID(instance)),
                    "model": _text(nvml.nvmlDeviceGetName(instance)),
                }
    return names


def _text(value: Any) -> str:
    """Releases of nvidia-ml-py before 11.515 return bytes."""
    return value.decode() if isinstance(value, bytes) else str(value)
