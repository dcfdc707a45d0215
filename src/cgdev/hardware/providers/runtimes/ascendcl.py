"""AscendCL, which comes with CANN."""

from __future__ import annotations

from typing import Any

from cgdev.hardware.providers.runtimes import Runtime, Seen
from cgdev.model.devices import Device

HUGE_PAGES_FIRST, TO_DEVICE, TO_HOST = 0, 1, 2


class AscendCl(Runtime):
    name = "AscendCL"
    libraries = ("libascendcl.so",)
    declarations = """
        int aclInit(const char *config);
        int aclrtGetDeviceCount(uint32_t *count);
        int aclrtDeviceGetPCIBusId(int32_t device, char *text, int32_t size);
        int aclrtGetPhyDevIdByLogicDevId(int32_t device, int32_t *physical);
        int aclrtSetDevice(int32_t device);
        int aclrtMalloc(void **memory, size_t size, int policy);
        int aclrtMemcpy(void *to, size_t room, const void *from, size_t size, int direction);
    """
    no_device = (207004,)

    def devices(self) -> list[Seen]:
        count = self.ffi.new("uint32_t *")
        has_any = self.finds("aclInit", self.ffi.NULL) and self.finds("aclrtGetDeviceCount", count)
        return [self._seen(index) for index in range(count[0] if has_any else 0)]

    def _seen(self, device: int) -> Seen:
        text, physical = self.ffi.new("char[32]"), self.ffi.new("int32_t *")
        has_address = self.offers("aclrtDeviceGetPCIBusId", device, text, len(text))
        has_id = self.offers("aclrtGetPhyDevIdByLogicDevId", device, physical)
        return Seen(
            self.address(text) if has_address else None, minor=physical[0] if has_id else None
        )

    def compare(self, seen: Seen, device: Device) -> tuple[str, bool] | None:
        """Prefer the physical id: two chips can share an address, and old ones report none."""
        by_address = super().compare(seen, device)
        if seen.minor is None or (by_address and not by_address[1]):
            return by_address
        return "physical id", seen.minor == device.nodes[0].minor

    def round_trip(self, sent: Any, received: Any, size: int) -> None:
        memory = self.ffi.new("void **")
        self.call("aclrtSetDevice", 0)
        self.call("aclrtMalloc", memory, size, HUGE_PAGES_FIRST)
        self.call("aclrtMemcpy", memory[0], size, sent, size, TO_DEVICE)
        self.call("aclrtMemcpy", received, size, memory[0], size, TO_HOST)
