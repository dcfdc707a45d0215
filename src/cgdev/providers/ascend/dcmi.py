"""Asks Huawei's management library, libdcmi, which chip is where.

The library comes with the driver, so it is opened at run time, and in a child process: it can
hang or crash when a chip does.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import cffi

from cgdev.devices import format_pci
from cgdev.errors import NodeFaultError
from cgdev.providers.ascend.chips import Chip
from cgdev.sysroot import Sysroot

# Never below a sysroot: root must not run code that came in someone's snapshot.
LOCATIONS = (
    "/usr/local/dcmi/libdcmi.so",
    "/usr/local/Ascend/driver/lib64/driver/libdcmi.so",
    "libdcmi.so",
)
SECONDS = 20
LIST_LENGTH = 64
NOT_SUPPORTED = -8255
ERRORS = {
    -8002: "not permitted",
    -8005: "internal error; is the driver loaded?",
    -8006: "timed out",
    -8012: "not ready",
    -8013: "not supported in a container",
    -8020: "the chip is claimed by another mount namespace",
    NOT_SUPPORTED: "not supported",
}
DECLARATIONS = """
    struct pcie_info { unsigned vendor, subvendor, device, subdevice; int domain;
                       unsigned bus, slot, function; char reserved[32]; };

    int dcmi_init(void);
    int dcmi_get_card_list(int *count, int *cards, int length);
    int dcmi_get_card_num_list(int *count, int *cards, int length);
    int dcmi_get_device_num_in_card(int card, int *count);
    int dcmi_get_device_logic_id(int *logic, int card, int chip);
    int dcmi_get_device_phyid_from_logicid(unsigned logic, unsigned *physical);
    int dcmi_get_device_pcie_info_v2(int card, int chip, struct pcie_info *);

    int dcmiv2_init(void);
    int dcmiv2_get_device_list(int *devices, int *count, int length);
    int dcmiv2_get_chip_phy_id_by_dev_id(unsigned device, unsigned *physical);
    int dcmiv2_get_device_pcie_info(int device, struct pcie_info *);
"""


def chips(root: Sysroot, library: str | None) -> list[Chip]:
    """The chips that answer. One that does not is left out, and costs no other its place."""
    rows = root.ask("DCMI", lambda: [vars(c) for c in _Dcmi(library).chips()], SECONDS)
    return [Chip(**row) for row in rows]


class _Dcmi:
    def __init__(self, library: str | None) -> None:
        self._ffi: Any = cffi.FFI()
        self._ffi.cdef(DECLARATIONS)
        for location in [library] if library else LOCATIONS:
            try:
                self._library = self._ffi.dlopen(location)
                return
            except OSError as error:
                failure = str(error).partition(".  Additionally")[0]
        raise NodeFaultError(f"libdcmi cannot be loaded ({failure})")

    def _try(self, name: str, *arguments: Any) -> int:
        # Old drivers lack some of the symbols.
        function = getattr(self._library, name, None)
        return NOT_SUPPORTED if function is None else int(function(*arguments))

    def _call(self, name: str, *arguments: Any) -> None:
        code = self._try(name, *arguments)
        if code:
            raise _failure(name, code)

    def chips(self) -> list[Chip]:
        code = self._try("dcmi_init")
        if code == NOT_SUPPORTED:
            self._call("dcmiv2_init")
            return list(self._chips_of_a_950())
        if code:
            raise _failure("dcmi_init", code)
        return list(self._chips_by_card())

    def _chips_by_card(self) -> Iterator[Chip]:
        new = self._ffi.new
        count, cards = new("int *"), new("int[]", LIST_LENGTH)
        has_new_name = hasattr(self._library, "dcmi_get_card_list")
        listing = "dcmi_get_card_list" if has_new_name else "dcmi_get_card_num_list"
        self._call(listing, count, cards, LIST_LENGTH)
        for card in list(cards)[: max(0, count[0])]:
            if self._try("dcmi_get_device_num_in_card", card, count):
                continue
            for chip in range(min(count[0], LIST_LENGTH)):
                logic, physical, pcie = new("int *"), new("unsigned *"), new("struct pcie_info *")
                if not (
                    self._try("dcmi_get_device_logic_id", logic, card, chip)
                    or logic[0] < 0
                    or self._try("dcmi_get_device_phyid_from_logicid", logic[0], physical)
                    or self._try("dcmi_get_device_pcie_info_v2", card, chip, pcie)
                ):
                    yield Chip(physical[0], _address(pcie))

    def _chips_of_a_950(self) -> Iterator[Chip]:
        new = self._ffi.new
        count, devices = new("int *"), new("int[]", LIST_LENGTH)
        self._call("dcmiv2_get_device_list", devices, count, LIST_LENGTH)
        for device in list(devices)[: max(0, count[0])]:
            physical, pcie = new("unsigned *"), new("struct pcie_info *")
            if self._try("dcmiv2_get_chip_phy_id_by_dev_id", device, physical):
                continue
            code = self._try("dcmiv2_get_device_pcie_info", device, pcie)
            # A passing failure must not pass for a chip on UnifiedBus, which has no address.
            if code not in (0, NOT_SUPPORTED):
                continue
            on_pci = code == 0 and any((pcie.domain, pcie.bus, pcie.slot, pcie.function))
            yield Chip(physical[0], _address(pcie) if on_pci else None, "Ascend 950")


def _address(pcie: Any) -> str:
    return format_pci(pcie.domain, pcie.bus, pcie.slot, pcie.function)


def _failure(name: str, code: int) -> NodeFaultError:
    meaning = f" ({ERRORS[code]})" if code in ERRORS else ""
    return NodeFaultError(f"{name} returned {code}{meaning}")
