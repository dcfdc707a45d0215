"""Every PCI function, with its NUMA nodes and its place in the PCI tree.

`read` is the entry point for every source, and only `_ask_hwloc` starts hwloc.
"""

from __future__ import annotations

import importlib
import os
from contextlib import suppress
from typing import Any

from cgdev.errors import BadInputError, NodeFaultError, cause, cause_with_path
from cgdev.hardware.sysroot import Sysroot
from cgdev.model.devices import PCI_BUS, PciFunction, format_pci, pci_address, pci_order
from cgdev.system import forked
from cgdev.system.files import BOOT_ID

ID_FILES = ("class", "vendor", "device", "subsystem_vendor", "subsystem_device")
PCI_TO_PCI_BRIDGE = 0x0604
CACHE_FORMAT = 2
HWLOC_SECONDS = 60
MOST_PEERS = 256
MAX_XML_BYTES = 64 << 20


def read(source: Sysroot | str) -> list[PciFunction]:
    """List the functions of a machine or of an XML file, in address order, without bridges."""
    rows = _from_xml(source) if isinstance(source, str) else _from_machine(source)
    functions = [
        PciFunction(*(tuple(field) if type(field) is list else field for field in row))  # type: ignore[arg-type]
        for row in rows
    ]
    return sorted(functions, key=lambda function: pci_order(function.address))


def _from_machine(root: Sysroot) -> Any:
    """Reading PCI config space is the slow part, so hwloc's answer is cached."""
    try:
        bus = _listing(root)
        key = [CACHE_FORMAT, root.text(BOOT_ID), bus]
        rows = root.load_cache("pci", key)
        if rows is not None:
            return rows
        rows = _load(root.prefix, None) if bus else []
        # hwloc 2 drops the functions in domains above ffff, which Intel VMD uses.
        seen, sockets = {row[0] for row in rows}, {tuple(row[6]): row[8] for row in rows}
        added = (_from_sysfs(root, address, sockets) for address in bus if address not in seen)
        rows += [row for row in added if row]
        if _listing(root) == bus:
            root.save_cache("pci", rows, key)
    except (OSError, ValueError, NodeFaultError) as error:
        failure = BadInputError if root.prefix else NodeFaultError
        where = root.prefix or "this machine"
        raise failure(f"cannot read the PCI devices of {where}: {cause_with_path(error)}") from None
    return rows


def _listing(root: Sysroot) -> dict[str, int]:
    """Each PCI address, with a number that changes when a new function appears there."""
    found = {}
    for address in root.names(PCI_BUS):
        with suppress(FileNotFoundError):
            status = os.stat(root.path(f"{PCI_BUS}/{address}/class"))
            # sysfs never reuses an inode number, but forgets its times. A disk does the reverse.
            found[address] = status.st_ctime_ns if root.prefix else status.st_ino
    return found


def _from_sysfs(root: Sysroot, address: str, sockets: dict[Any, int | None]) -> list[object] | None:
    directory = f"{PCI_BUS}/{address}"
    class_code, *ids = (int(root.text(f"{directory}/{name}") or "0", 16) for name in ID_FILES)
    if class_code >> 8 == PCI_TO_PCI_BRIDGE or not root.exists(directory):
        return None
    node = int(root.text(f"{directory}/numa_node") or "-1")
    numa = [node] if node >= 0 else root.numbered("/sys/devices/system/node", "node") or [0]
    above = os.path.realpath(root.path(directory))[len(root.prefix) :].split("/")[:-1]
    bridges = [part for part in above if pci_address(part) or (part[:3] == "pci" and ":" in part)]
    return [address, class_code >> 8, *ids, numa, bridges, sockets.get(tuple(numa))]


def _from_xml(path: str) -> Any:
    from xml.etree import ElementTree

    failure = f"cannot read the topology {path}"
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_XML_BYTES + 1)
        if len(content) > MAX_XML_BYTES:
            raise BadInputError(f"{failure}: it is larger than the limit of 64 MiB")
        # hwloc's built-in parser reads only its own output: no comments, no byte-order mark,
        # no single quotes. So a real parser reads the file, and hwloc gets a plain copy.
        document = ElementTree.fromstring(content)
        plain = ElementTree.tostring(document, encoding="unicode").replace(" />", "/>")
    except OSError as error:
        raise BadInputError(f"{failure}: {cause(error)}") from None
    except (ElementTree.ParseError, ValueError, LookupError, RecursionError) as error:
        raise BadInputError(f"{failure}: it is not well-formed XML ({error})") from None
    if document.tag != "topology":
        raise BadInputError(f"{failure}: it is not hwloc's XML; write one with lstopo --whole-io")
    try:
        return _load("", plain.replace("&#09;", "&#9;").encode())
    except NodeFaultError as error:
        version = document.get("version", "1")
        if not version.startswith(("1", "2")):
            from cgdev._hwloc import ffi, lib

            raise BadInputError(
                f"{failure}: its format, version {version}, is too new for hwloc "
                f"{ffi.string(lib.cgdev_hwloc_version()).decode()}; upgrade hwloc, or export "
                "it again with lstopo --export-xml-flags v2"
            ) from None
        raise BadInputError(f"{failure}: {error}") from None


def _load(sysroot: str, xml: bytes | None) -> Any:
    try:
        importlib.import_module("cgdev._hwloc")  # Before the fork.
    except ImportError as error:
        raise NodeFaultError(f"cannot load hwloc: {error}") from None
    return forked.call("hwloc", lambda: _ask_hwloc(sysroot, xml), HWLOC_SECONDS)


def _ask_hwloc(sysroot: str, xml: bytes | None) -> list[list[object]]:
    """Runs in a child process, so that it can remove the HWLOC_* variables."""
    from cgdev._hwloc import ffi, lib

    for name in [name for name in os.environ if name.startswith("HWLOC_")]:
        del os.environ[name]
    # Plugins would load vendor libraries and connect to X displays.
    os.environ["HWLOC_PLUGINS_PATH"] = ""
    # Make builds of hwloc with libxml2 read a file just as builds without libxml2 do.
    os.environ["HWLOC_LIBXML"] = "0"
    if xml is None:
        os.environ["HWLOC_COMPONENTS"] = "linux,no_os,stop"
    if sysroot:
        os.environ["HWLOC_FSROOT"] = sysroot

    handle = ffi.new("hwloc_topology_t *")
    if lib.hwloc_topology_init(handle) != 0:
        raise NodeFaultError("hwloc could not start")
    topology = handle[0]
    try:
        if (
            lib.cgdev_keep_everything(topology) != 0
            or (xml and lib.hwloc_topology_set_xmlbuffer(topology, xml, len(xml) + 1) != 0)
            or lib.hwloc_topology_load(topology) != 0
        ):
            raise NodeFaultError(f"hwloc refused it ({os.strerror(ffi.errno)})")
        rows = []
        function = ffi.NULL
        while function := lib.hwloc_get_next_pcidev(topology, function):
            rows.append(_describe(topology, function, with_names=xml is not None))
        return [row for row in rows if row[1] != PCI_TO_PCI_BRIDGE]
    finally:
        lib.hwloc_topology_destroy(topology)


def _describe(topology: Any, function: Any, with_names: bool) -> list[object]:
    """The fields of a PciFunction, in order."""
    from cgdev._hwloc import ffi, lib

    pci = ffi.new("struct cgdev_pci *")
    bridges: list[str] = []
    bridge = function
    while bridge := lib.cgdev_bridge_above(bridge):
        lib.cgdev_describe(bridge, pci)
        address = format_pci(pci.domain, pci.bus, pci.slot, pci.function)
        bridges.insert(0, address if pci.class_id else f"pci{address[:-5]}")
    numa = []
    node = -1
    while (node := lib.cgdev_next_numa_node(topology, function, node)) != -1:
        numa.append(node)
    lib.cgdev_describe(function, pci)
    row: list[object] = [format_pci(pci.domain, pci.bus, pci.slot, pci.function), pci.class_id]
    row += [pci.vendor, pci.device, pci.subvendor, pci.subdevice, numa, bridges]
    socket = lib.cgdev_socket(topology, function)
    row.append(None if socket < 0 else socket)
    if with_names:
        label = lib.hwloc_obj_get_info_by_name(function, b"PCIDevice")
        verbs = []
        child = ffi.NULL
        while child := lib.cgdev_next_verbs_device(function, child):
            verbs.append(ffi.string(lib.cgdev_name(child)).decode(errors="replace"))
        row += [ffi.string(label).decode(errors="replace") if label else None, verbs]
        row.append(_links(topology, function))
    return row


def _links(topology: Any, function: Any) -> list[str]:
    """The addresses of the functions that this function has a direct link to."""
    from cgdev._hwloc import ffi, lib

    peers, pci = ffi.new("hwloc_obj_t[]", MOST_PEERS), ffi.new("struct cgdev_pci *")
    addresses = []
    for index in range(lib.cgdev_linked(topology, function, peers, MOST_PEERS)):
        lib.cgdev_describe(peers[index], pci)
        addresses.append(format_pci(pci.domain, pci.bus, pci.slot, pci.function))
    return addresses
