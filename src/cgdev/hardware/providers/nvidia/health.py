"""An NVIDIA GPU's health and processes, through NVML where it is installed, and its reset."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cgdev.errors import NodeFaultError
from cgdev.hardware.providers.base import Provider, from_replies
from cgdev.hardware.providers.nvidia import nvml as names
from cgdev.hardware.sysroot import Sysroot
from cgdev.model.devices import Device, Health, Level
from cgdev.system import forked, programs

RESET_SECONDS = 120
# NVML's own numbers, which old releases of nvidia-ml-py do not all name.
NOT_SUPPORTED, FUNCTION_NOT_FOUND, GPU_IS_LOST, RESET_REQUIRED = 3, 13, 15, 16
SIGNS: dict[str, tuple[Level, str]] = {
    "gpu-lost": ("isolated", "NVML has lost it"),
    "remap-failed": ("isolated", "it has no spare row of memory left"),
    "reset-required": ("restart-device", "NVML asks for a reset"),
    "remap-pending": ("restart-device", "bad memory is set aside only by a reset"),
    "ecc-uncorrected": ("restart-device", "it has had uncorrected memory errors"),
}


class NvidiaHealth(Provider):
    can_reset = True

    def health(self, root: Sysroot, cards: list[Device]) -> dict[str, Health]:
        def judge(codes: list[str]) -> Health:
            signs = [(code, *SIGNS[code.partition("=")[0]]) for code in codes]
            return Health.worst([Health(level, (code,), text) for code, level, text in signs])

        return from_replies("NVML", cards, _ask_each(_signs, cards) or [], judge)

    def processes(self, root: Sysroot, cards: list[Device]) -> list[int] | None:
        replies = _ask_each(_pids, cards)
        for reply in replies or ():
            if not isinstance(reply, list):
                raise NodeFaultError(reply or "NVML gave no answer")
        return None if replies is None else [pid for reply in replies for pid in reply]

    def reset(self, root: Sysroot, card: Device) -> None:
        if root.prefix:
            raise NodeFaultError("this machine's nvidia-smi knows nothing of the GPUs in a sysroot")
        tool = programs.find("nvidia-smi", programs.PATH)
        if tool is None:
            raise NodeFaultError("nvidia-smi is not installed")
        programs.output([tool, "--gpu-reset", "-i", str(card.pci)], RESET_SECONDS)


def _ask_each(question: Callable[[Any, str], Any], cards: list[Device]) -> list[Any] | None:
    """None where NVML is not installed."""
    if not names.is_installed():
        return None

    def ask(addresses: list[str]) -> list[Any]:
        import pynvml as nvml

        try:
            nvml.nvmlInit()
        except nvml.NVMLError_LibraryNotFound:
            return [False] * len(addresses)
        replies = []
        for address in addresses:
            try:
                replies.append(question(nvml, address))
            except nvml.NVMLError as error:
                replies.append(f"NVML: {error}")
        return replies

    replies = forked.call_for_each("NVML", ask, [str(c.pci) for c in cards], names.SECONDS)
    return None if any(reply is False for reply in replies) else replies


def _pids(nvml: Any, address: str) -> list[int]:
    card = nvml.nvmlDeviceGetHandleByPciBusId(address.encode())
    return [process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses(card)]


def _signs(nvml: Any, address: str) -> list[str]:
    def optional(name: str, *arguments: Any) -> Any:
        try:
            return getattr(nvml, name)(card, *arguments) if hasattr(nvml, name) else None
        except nvml.NVMLError as error:
            if error.value not in (NOT_SUPPORTED, FUNCTION_NOT_FOUND):
                raise
            return None

    try:
        card = nvml.nvmlDeviceGetHandleByPciBusId(address.encode())
        _, _, pending, failed = optional("nvmlDeviceGetRemappedRows") or (0, 0, 0, 0)
        pending = pending or optional("nvmlDeviceGetRetiredPagesPendingStatus")
        uncorrected = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        errors = optional("nvmlDeviceGetTotalEccErrors", *uncorrected)
    except nvml.NVMLError as error:
        if error.value not in (GPU_IS_LOST, RESET_REQUIRED):
            raise
        return ["gpu-lost" if error.value == GPU_IS_LOST else "reset-required"]
    signs = {"remap-failed": failed, "remap-pending": pending, f"ecc-uncorrected={errors}": errors}
    return [code for code, is_there in signs.items() if is_there]
