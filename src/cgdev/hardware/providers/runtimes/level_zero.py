"""Level Zero's loader, with the driver for Intel's GPUs behind it."""

from __future__ import annotations

from typing import Any

from cgdev.hardware.providers.runtimes import Runtime, Seen
from cgdev.model.devices import format_pci

GPUS_ONLY, SYNCHRONOUS, ALIGNMENT = 1, 1, 64
# The number that each structure starts with.
TYPES = {
    "ze_pci_ext_properties_t": 0x10008,
    "ze_context_desc_t": 0xD,
    "ze_device_mem_alloc_desc_t": 0x15,
    "ze_command_queue_desc_t": 0xE,
}


class LevelZero(Runtime):
    name = "Level Zero"
    libraries = ("libze_loader.so.1",)
    declarations = """
        typedef struct { int stype; void *pNext; uint32_t flags; } ze_context_desc_t;
        typedef struct {
            int stype; void *pNext; uint32_t flags, ordinal;
        } ze_device_mem_alloc_desc_t;
        typedef struct {
            int stype; void *pNext; uint32_t ordinal, index, flags; int mode, priority;
        } ze_command_queue_desc_t;
        typedef struct {
            int stype; void *pNext; uint32_t address[4]; int64_t maxSpeed[2];
        } ze_pci_ext_properties_t;
        int zeInit(uint32_t flags);
        int zeDriverGet(uint32_t *count, void **drivers);
        int zeDeviceGet(void *driver, uint32_t *count, void **devices);
        int zeDevicePciGetPropertiesExt(void *device, ze_pci_ext_properties_t *properties);
        int zeContextCreate(void *driver, ze_context_desc_t *how, void **context);
        int zeMemAllocDevice(void *context, ze_device_mem_alloc_desc_t *how, size_t size,
            size_t alignment, void *device, void **memory);
        int zeCommandListCreateImmediate(void *context, void *device,
            ze_command_queue_desc_t *how, void **list);
        int zeCommandListAppendMemoryCopy(void *list, void *to, const void *from, size_t size,
            void *signal, uint32_t count, void **awaited);
    """
    # The loader gives the same status when it finds no driver.
    no_device = (0x78000001,)
    status_format = "#x"

    def devices(self) -> list[Seen]:
        if not self.finds("zeInit", GPUS_ONLY):
            return []
        seen = [self._seen(device) for _, device in self._handles()]
        # By default each tile of a card is a device.
        return [*dict.fromkeys(seen)] if all(each.pci for each in seen) else seen[:1]

    def _handles(self) -> list[tuple[Any, Any]]:
        drivers = self._listed("zeDriverGet")
        return [(each, device) for each in drivers for device in self._listed("zeDeviceGet", each)]

    def _listed(self, function: str, *owner: Any) -> list[Any]:
        count = self.ffi.new("uint32_t *")
        self.call(function, *owner, count, self.ffi.NULL)
        handles = self.ffi.new("void *[]", count[0])
        self.call(function, *owner, count, handles)
        return [*handles]

    def _seen(self, device: Any) -> Seen:
        properties = self._new("ze_pci_ext_properties_t")
        has_address = self.offers("zeDevicePciGetPropertiesExt", device, properties)
        return Seen(format_pci(*properties.address) if has_address else None)

    def _new(self, name: str, **fields: int) -> Any:
        return self.ffi.new(f"{name} *", {"stype": TYPES[name], **fields})

    def round_trip(self, sent: Any, received: Any, size: int) -> None:
        (driver, device), null = self._handles()[0], self.ffi.NULL
        context, memory, commands = (self.ffi.new("void **") for _ in range(3))
        self.call("zeContextCreate", driver, self._new("ze_context_desc_t"), context)
        how = self._new("ze_device_mem_alloc_desc_t")
        self.call("zeMemAllocDevice", context[0], how, size, ALIGNMENT, device, memory)
        how = self._new("ze_command_queue_desc_t", mode=SYNCHRONOUS)
        self.call("zeCommandListCreateImmediate", context[0], device, how, commands)
        for ends in ((memory[0], sent), (received, memory[0])):
            self.call("zeCommandListAppendMemoryCopy", commands[0], *ends, size, null, 0, null)
