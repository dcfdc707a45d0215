"""Calls Huawei's management library, libdcmi, to locate chips, read their health and reset them.

The library comes with the driver, so it is opened at run time. It is opened in a child process,
because it can hang or crash when a chip does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from cgdev.errors import NodeFaultError
from cgdev.hardware.providers.ascend.chips import Chip
from cgdev.hardware.sysroot import Sysroot
from cgdev.model.devices import format_pci
from cgdev.system import forked

# These are never looked up below a sysroot: root must not run code from someone's snapshot.
LOCATIONS = (
    "/usr/local/dcmi/libdcmi.so",
    "/usr/local/Ascend/driver/lib64/driver/libdcmi.so",
    "libdcmi.so",
)
SECONDS = 20
LIST_LENGTH = 64
MOST_CODES = 128
# The process call takes no length, and today's driver writes up to 64 entries.
MOST_PROCESSES = 1024
NOT_READY, NOT_SUPPORTED = -8012, -8255
IN_BAND, FULLY_UP = 1, 16
EVERY_CARD = 0xFF
ERRORS = {
    -8002: "not permitted",
    -8005: "internal error; is the driver loaded?",
    -8006: "timed out",
    NOT_READY: "not ready",
    -8013: "not supported in a container",
    -8015: "the reset failed",
    -8020: "the chip is claimed by another mount namespace",
    NOT_SUPPORTED: "not supported",
}
DECLARATIONS = """
    struct pcie_info { unsigned vendor, subvendor, device, subdevice; int domain;
                       unsigned bus, slot, function; char reserved[32]; };
    struct board_info { unsigned board, pcb, bom, slot; };
    struct process_info { int pid; unsigned long bytes; };

    int dcmi_init(void);
    int dcmi_get_card_list(int *count, int *cards, int length);
    int dcmi_get_card_num_list(int *count, int *cards, int length);
    int dcmi_get_device_num_in_card(int card, int *count);
    int dcmi_get_device_logic_id(int *logic, int card, int chip);
    int dcmi_get_device_phyid_from_logicid(unsigned logic, unsigned *physical);
    int dcmi_get_device_pcie_info_v2(int card, int chip, struct pcie_info *);
    int dcmi_get_device_health(int card, int chip, unsigned *health);
    int dcmi_get_device_errorcode_v2(int card, int chip, int *count, unsigned *codes, unsigned);
    int dcmi_get_device_board_info(int card, int chip, struct board_info *);
    int dcmi_get_netdev_brother_device(int card, int chip, int *brother);
    int dcmi_get_device_resource_info(int card, int chip, struct process_info *, int *count);
    int dcmi_get_device_boot_status(int card, int chip, int *status);
    int dcmi_set_device_reset(int card, int chip, int channel);

    int dcmiv2_init(void);
    int dcmiv2_get_device_list(int *devices, int *count, int length);
    int dcmiv2_get_chip_phy_id_by_dev_id(unsigned device, unsigned *physical);
    int dcmiv2_get_device_pcie_info(int device, struct pcie_info *);
    int dcmiv2_get_device_health(int device, unsigned *health);
    int dcmiv2_get_device_error_code_list(int device, int *count, unsigned *codes, unsigned most);
    int dcmiv2_get_device_proc_mem_info(int device, struct process_info *, int *count);
    int dcmiv2_get_device_boot_status(int device, int *status);
    int dcmiv2_reset_device(int device, int channel);
"""


def chips(root: Sysroot, library: str | None) -> list[Chip]:
    """The chips that answer. A chip that does not is left out, and the others keep their ids."""
    rows = root.ask("DCMI", lambda: [c._asdict() for c in Dcmi(library).chips()], SECONDS)
    return [Chip(**row) for row in rows]


def ask(
    library: str | None, question: Question, physical_ids: list[int], seconds: float | None = None
) -> list[Any]:
    """One answer for each chip, or NodeFaultError."""
    _declared()

    def answers() -> list[Any]:
        dcmi = Dcmi(library)
        return [question(dcmi, dcmi.place(physical)) for physical in physical_ids]

    return list(forked.call("DCMI", answers, seconds or SECONDS))


def ask_each(
    root: Sysroot, library: str | None, question: Question, physical_ids: list[int]
) -> dict[str, Any]:
    """As `ask`, but keyed by physical id. A chip that fails has the error's text as its answer."""
    _declared()

    def start() -> Callable[[str], Any]:
        dcmi = Dcmi(library)

        def answer(physical: str) -> Any:
            try:
                return question(dcmi, dcmi.place(int(physical)))
            except NodeFaultError as error:
                return str(error)

        return answer

    return root.ask_each("DCMI", start, [*map(str, physical_ids)], SECONDS)


@functools.cache
def _declared() -> Any:
    """Parse the declarations once, before children are forked: parsing is slower than a call."""
    import cffi

    ffi = cffi.FFI()
    ffi.cdef(DECLARATIONS)
    return ffi


class Dcmi:
    def __init__(self, library: str | None) -> None:
        self._ffi: Any = _declared()
        self._library = self._open(library)
        code = self._try("dcmi_init")
        self._is_950 = code == NOT_SUPPORTED
        if self._is_950:
            self._call("dcmiv2_init")
        elif code:
            raise _failure("dcmi_init", code)
        self._places = dict(self._devices_of_a_950() if self._is_950 else self._chips_by_card())

    def _open(self, library: str | None) -> Any:
        for location in [library] if library else LOCATIONS:
            try:
                return self._ffi.dlopen(location)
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

    def _chips_by_card(self) -> Iterator[tuple[int, Place]]:
        new = self._ffi.new
        count, cards = new("int *"), new("int[]", LIST_LENGTH)
        has_new_name = hasattr(self._library, "dcmi_get_card_list")
        listing = "dcmi_get_card_list" if has_new_name else "dcmi_get_card_num_list"
        self._call(listing, count, cards, LIST_LENGTH)
        for card in list(cards)[: max(0, count[0])]:
            if self._try("dcmi_get_device_num_in_card", card, count):
                continue
            for chip in range(min(count[0], LIST_LENGTH)):
                logic, physical = new("int *"), new("unsigned *")
                if not (
                    self._try("dcmi_get_device_logic_id", logic, card, chip)
                    or logic[0] < 0
                    or self._try("dcmi_get_device_phyid_from_logicid", logic[0], physical)
                ):
                    yield physical[0], (card, chip)

    def _devices_of_a_950(self) -> Iterator[tuple[int, Place]]:
        new = self._ffi.new
        count, devices, physical = new("int *"), new("int[]", LIST_LENGTH), new("unsigned *")
        self._call("dcmiv2_get_device_list", devices, count, LIST_LENGTH)
        for device in list(devices)[: max(0, count[0])]:
            if not self._try("dcmiv2_get_chip_phy_id_by_dev_id", device, physical):
                yield physical[0], (device,)

    def _name(self, usual: str, on_a_950: str | None = None) -> str:
        return f"dcmiv2_{on_a_950 or usual}" if self._is_950 else f"dcmi_{usual}"

    def chips(self) -> Iterator[Chip]:
        name = self._name("get_device_pcie_info_v2", "get_device_pcie_info")
        for physical, place in self._places.items():
            pcie = self._ffi.new("struct pcie_info *")
            code = self._try(name, *place, pcie)
            if not self._is_950 and not code:
                yield Chip(physical, _address(pcie))
            # A temporary failure must not be mistaken for a chip on UnifiedBus, with no address.
            elif self._is_950 and code in (0, NOT_SUPPORTED):
                on_pci = code == 0 and any((pcie.domain, pcie.bus, pcie.slot, pcie.function))
                yield Chip(physical, _address(pcie) if on_pci else None, "Ascend 950")

    def place(self, physical: int) -> Place:
        if physical not in self._places:
            raise NodeFaultError(f"DCMI does not list chip {physical}")
        return self._places[physical]

    def health(self, place: Place) -> list[int]:
        """The health value and then the error codes, or NOT_READY alone."""
        new, name = self._ffi.new, self._name("get_device_health")
        health, count, codes = new("unsigned *"), new("int *"), new("unsigned[]", MOST_CODES)
        code = self._try(name, *place, health)
        if code == NOT_READY:
            return [code]
        if code:
            raise _failure(name, code)
        name = self._name("get_device_errorcode_v2", "get_device_error_code_list")
        self._call(name, *place, count, codes, MOST_CODES)
        return [health[0], *list(codes)[: max(0, count[0])]]

    def board(self, place: Place) -> int:
        info = self._ffi.new("struct board_info *")
        self._call("dcmi_get_device_board_info", *place, info)
        return int(info.board)

    def with_brother(self, place: Place) -> list[int]:
        """The physical ids on an A3's card and on its paired card, which some main boards lack."""
        brother = self._ffi.new("int *")
        self._call("dcmi_get_netdev_brother_device", *place, brother)
        cards = {place[0], brother[0]} - {-1}
        if not cards <= {other[0] for other in self._places.values()}:
            raise NodeFaultError(f"DCMI does not list the brother card, {brother[0]}")
        return [physical for physical, other in self._places.items() if other[0] in cards]

    def processes(self, place: Place) -> list[int]:
        found = self._ffi.new("struct process_info[]", MOST_PROCESSES)
        count = self._ffi.new("int *")
        name = self._name("get_device_resource_info", "get_device_proc_mem_info")
        self._call(name, *place, found, count)
        if not 0 <= count[0] <= MOST_PROCESSES:
            raise NodeFaultError(f"{name} counts {count[0]} processes")
        return [found[index].pid for index in range(count[0])]

    def has_booted(self, place: Place) -> bool:
        status = self._ffi.new("int *")
        self._call(self._name("get_device_boot_status"), *place, status)
        return bool(status[0] == FULLY_UP)

    def reset(self, place: Place) -> None:
        if place[0] == EVERY_CARD or place[0] < 0:
            raise NodeFaultError(f"the card's id is {place[0]:#x}, which would reset every card")
        self._call(self._name("set_device_reset", "reset_device"), *place, IN_BAND)


# DCMI's address of a chip: its card's id and its index on the card, or on a 950 a single id.
Place = tuple[int, ...]
Question = Callable[[Dcmi, Place], Any]


def _address(pcie: Any) -> str:
    return format_pci(pcie.domain, pcie.bus, pcie.slot, pcie.function)


def _failure(name: str, code: int) -> NodeFaultError:
    meaning = f" ({ERRORS[code]})" if code in ERRORS else ""
    return NodeFaultError(f"{name} returned {code}{meaning}")
