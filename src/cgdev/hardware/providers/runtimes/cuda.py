"""CUDA's driver API, which comes with NVIDIA's driver."""

from __future__ import annotations

from typing import Any

from cgdev.hardware.providers.runtimes import AbsentError, Runtime, Seen
from cgdev.model.devices import Device

STUB_LIBRARY = 34


class Cuda(Runtime):
    name = "CUDA"
    libraries = ("libcuda.so.1",)
    # cuda.h maps the plain names to these names with a suffix.
    declarations = """
        int cuInit(unsigned flags);
        int cuDeviceGetCount(int *count);
        int cuDeviceGet(int *device, int index);
        int cuDeviceGetUuid_v2(void *uuid, int device);
        int cuDeviceGetPCIBusId(char *text, int size, int device);
        int cuDevicePrimaryCtxRetain(void **context, int device);
        int cuCtxSetCurrent(void *context);
        int cuMemAlloc_v2(unsigned long long *memory, size_t size);
        int cuMemcpyHtoD_v2(unsigned long long memory, const void *from, size_t size);
        int cuMemcpyDtoH_v2(void *to, unsigned long long memory, size_t size);
    """
    no_device = (100,)

    def require(self, function: str, status: int) -> None:
        if status == STUB_LIBRARY:
            raise AbsentError(f"{self.libraries[0]} is the toolkit's stub, which has no device")
        super().require(function, status)

    def devices(self) -> list[Seen]:
        count = self.ffi.new("int *")
        if self.finds("cuInit", 0):
            self.call("cuDeviceGetCount", count)
        return [self._seen(self._device(index)) for index in range(count[0])]

    def _device(self, index: int) -> int:
        device = self.ffi.new("int *")
        self.call("cuDeviceGet", device, index)
        return int(device[0])

    def _seen(self, device: int) -> Seen:
        text, uuid = self.ffi.new("char[32]"), self.ffi.new("char[16]")
        self.call("cuDeviceGetPCIBusId", text, len(text), device)
        has_uuid = self.offers("cuDeviceGetUuid_v2", uuid, device)
        return Seen(self.address(text), self.ffi.buffer(uuid)[:].hex() if has_uuid else None)

    def compare(self, seen: Seen, device: Device) -> tuple[str, bool] | None:
        """Prefer the UUID, because the MIG instances of a card share the card's address."""
        own = (device.uuid or "").partition("-")[2].replace("-", "").lower()
        if seen.uuid and len(own) == len(seen.uuid):
            return "UUID", own == seen.uuid
        return super().compare(seen, device)

    def round_trip(self, sent: Any, received: Any, size: int) -> None:
        context, memory = self.ffi.new("void **"), self.ffi.new("unsigned long long *")
        self.call("cuDevicePrimaryCtxRetain", context, self._device(0))
        self.call("cuCtxSetCurrent", context[0])
        self.call("cuMemAlloc_v2", memory, size)
        self.call("cuMemcpyHtoD_v2", memory[0], sent, size)
        self.call("cuMemcpyDtoH_v2", received, memory[0], size)
