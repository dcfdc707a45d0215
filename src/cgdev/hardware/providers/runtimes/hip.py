"""HIP, which comes with ROCm."""

from __future__ import annotations

from typing import Any

from cgdev.hardware.providers.runtimes import Runtime, Seen
from cgdev.model.devices import Device

TO_DEVICE, TO_HOST = 1, 2


class Hip(Runtime):
    name = "HIP"
    libraries = tuple(
        f"{directory}libamdhip64.so.{version}"
        for directory in ("", "/opt/rocm/lib/")
        for version in (7, 6, 5)
    )
    declarations = """
        int hipGetDeviceCount(int *count);
        int hipDeviceGetPCIBusId(char *text, int size, int device);
        int hipSetDevice(int device);
        int hipMalloc(void **memory, size_t size);
        int hipMemcpy(void *to, const void *from, size_t size, int direction);
    """
    no_device = (100,)

    def devices(self) -> list[Seen]:
        count = self.ffi.new("int *")
        # This also starts the runtime. With no device, hipInit says only "invalid device".
        has_any = self.finds("hipGetDeviceCount", count)
        return [self._seen(index) for index in range(count[0] if has_any else 0)]

    def _seen(self, device: int) -> Seen:
        text = self.ffi.new("char[32]")
        self.call("hipDeviceGetPCIBusId", text, len(text), device)
        return Seen(self.address(text))

    def compare(self, seen: Seen, device: Device) -> tuple[str, bool] | None:
        """HIP's PCI function number may be the true one, a partition's number, or always 0."""
        slot = (device.pci or "")[:-1]
        spellings = device.pci, *(f"{slot}{number}" for number in (0, *device.partition))
        return ("address", seen.pci in spellings) if seen.pci else None

    def round_trip(self, sent: Any, received: Any, size: int) -> None:
        memory = self.ffi.new("void **")
        self.call("hipSetDevice", 0)
        self.call("hipMalloc", memory, size)
        self.call("hipMemcpy", memory[0], sent, size, TO_DEVICE)
        self.call("hipMemcpy", received, memory[0], size, TO_HOST)
