"""What a family of devices must tell cgdev. Every answer is plain data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cgdev.config import Config
from cgdev.errors import NodeFaultError, cause_with_path
from cgdev.hardware.sysroot import Sysroot
from cgdev.model.devices import Device, DeviceNode, Health, Kind, PciFunction, PlacementRule
from cgdev.system import forked

DRM_MAJOR = 226
INFINIBAND_MAJOR = 231
ACCEL_MAJOR = 261
SYSFS_SECONDS = 10


class ScanInput:
    """What a provider is given to find its devices."""

    def __init__(
        self, root: Sysroot, functions: list[PciFunction], recorded: list[Device], thorough: bool
    ) -> None:
        self.root = root
        # The functions that it claimed, in address order.
        self.functions = functions
        # Its cards as root last saw them, for when the driver will not say.
        self.recorded = recorded
        # Whether there is time to ask the vendor's library. At a job's start there is not.
        self.thorough = thorough
        # The provider sets this where it could not do without the library.
        self.skipped = False


class DriverFiles(NamedTuple):
    """What a container needs beside its devices' own files. The keys are paths in the container."""

    nodes: dict[str, DeviceNode]
    # The paths on the host, which are mounted read-only.
    mounts: dict[str, str]
    # The directories that go in front of LD_LIBRARY_PATH.
    libraries: list[str]
    variables: Mapping[str, str] = {}


class Provider:
    """A minimal family sets the first three, and has `claims`, `nodes` and `variables`."""

    family: str
    kind: Kind
    vendor: str
    # Names in /proc/devices. No file on their majors is open to a job that was not given it.
    drivers: tuple[str, ...] = ()
    # Fixed majors, withheld even before the driver loads, on a node that has such a card.
    fixed_majors: tuple[int, ...] = ()
    # The drivers that its PCI functions are bound to.
    pci_drivers: tuple[str, ...] = ()
    # The Flags= value of its lines in Slurm's gres.conf.
    gres_flags: str | None = None
    # The values of its AutoDetect that find this family, and how Slurm then sorts the devices:
    # in the order of `discover` ("vendor"), or by the names of their files ("file").
    gres_autodetect: Mapping[str, str] = {}
    # The shared files without which no program can use these devices.
    needed_paths: tuple[str, ...] = ()
    # The container runtimes that can run these devices.
    runtimes: tuple[str, ...] = ("runc", "crun")
    # The trusted profile: patterns for the driver's files, and those of them that hold libraries.
    mounts: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    # Whether the site's config describes it.
    is_configured = False
    # Whether `reset` does anything.
    can_reset = False
    # Names of PCI device ids, for when the driver gives none.
    models: Mapping[int, str] = {}

    def __init__(self, config: Config) -> None:
        self.config = config

    @property
    def prefix(self) -> str:
        """What the names of its devices start with."""
        return "nic" if self.kind == "rdma" else self.kind

    def claims(self, function: PciFunction, root: Sysroot | None) -> bool:
        """Is this function one of the family? `root` is None for an XML file."""
        raise NotImplementedError

    def describe(self, function: PciFunction) -> Device:
        """The device as far as PCI alone tells."""
        ids = f"{function.vendor:04x}:{function.device:04x}"
        return Device(
            id=function.address,
            family=self.family,
            kind=self.kind,
            vendor=self.vendor,
            model=self.models.get(function.device) or function.label or ids,
            pci=function.address,
            numa=function.numa,
            bridges=function.bridges,
        )

    def discover(self, scan: ScanInput) -> list[Device]:
        """The devices with their files, in the order of the vendor's own tool."""
        return numbered([self.card(scan.root, function) for function in scan.functions])

    def nodes(self, root: Sysroot, function: PciFunction) -> list[DeviceNode]:
        """The function's own device files, its main one first, where sysfs links them to it."""
        return []

    def card(self, root: Sysroot, function: PciFunction) -> Device:
        """The function as one device with its `nodes`, or as unusable if it has none."""
        device = self.describe(function)._replace(nodes=tuple(self.nodes(root, function)))
        return device if device.nodes else device.unusable(self.why_unbound(root, function))

    def why_unbound(self, root: Sysroot, function: PciFunction) -> str:
        """Say why the family's driver has nothing to show for a function."""
        bound, wanted = root.driver(function.directory), " or ".join(self.pci_drivers)
        if bound is None:
            return f"no driver is bound; it needs {wanted}"
        if bound in self.pci_drivers:
            return f"the {bound} driver is bound, but has not set the device up"
        return f"it is bound to {bound}, not to {wanted}"

    def withheld_majors(self, root: Sysroot, present: bool) -> set[int]:
        """Asked apart from `discover`, so that a family that fails there stays denied."""
        return {*root.majors(*self.drivers), *(self.fixed_majors if present else ())}

    def control_files(self, root: Sysroot) -> list[DeviceNode]:
        """The files that every job with one of these devices needs as well."""
        return []

    def reserved_files(self, root: Sysroot, functions: list[PciFunction]) -> list[DeviceNode]:
        """Files that reach an accelerator, though no device may own them: a split card's, say."""
        return []

    def complaints(self, root: Sysroot, held: Sequence[Device]) -> list[str]:
        """What an administrator should know about a job that has been given these."""
        return []

    def variables(self, held: Sequence[Device], visible: Sequence[Device]) -> dict[str, str | None]:
        """Select `held` in a process that can open `visible`. None unsets a variable.

        Both are in the order of `discover`, and `held` may be empty.
        """
        return {}

    def extra_variables(
        self, variables: Mapping[str, str | None], held: Sequence[Device]
    ) -> dict[str, str]:
        """What a job that holds these devices needs as well, given every family's variables."""
        return {}

    def main_files(self, device: Device) -> tuple[DeviceNode, ...]:
        """Those of its files that a program needs, which are what Slurm's gres.conf lists."""
        return device.nodes[:1]

    def huge_page_bytes(self, device: Device) -> int:
        """How much memory in huge pages its host should have for RDMA."""
        return 0

    def ucx_transports(self, device: Device) -> tuple[str, ...]:
        """What UCX_TLS must name for UCX to use this adapter, or this accelerator's memory."""
        return ()

    def placement_rule(
        self, devices: Sequence[Device], free: frozenset[str], count: int
    ) -> PlacementRule | None:
        """The vendor's limit on which `count` of these devices, all of one model, work together."""
        return None

    def prepare(self, root: Sysroot, functions: list[PciFunction]) -> None:
        """At boot, create whatever the driver would otherwise leave to its first user."""

    def driver_files(
        self, root: Sysroot, held: list[Device], controls: list[DeviceNode]
    ) -> DriverFiles:
        """`controls` are those of the family's shared device files that are there now."""
        mounts = {
            path: path for each in self.mounts for path in root.glob(each) if root.exists(path)
        }
        libraries = [path for path in self.libraries if root.exists(path)]
        return DriverFiles({node.path: node for node in controls}, mounts, libraries)

    # The rest is never called at a job's start. It is given whole cards, and may raise anything.

    def health(self, root: Sysroot, cards: list[Device]) -> dict[str, Health]:
        """What the driver knows of these working cards, by id. One that is left out is healthy."""
        return {}

    def is_virtual(self, card: Device) -> bool:
        return "VF" in card.model.split()

    def reset_group(self, root: Sysroot, card: Device, cards: list[Device]) -> list[Device]:
        """Those of the family's `cards` that this one's reset takes down. It goes to the first."""
        hive = [other for other in cards if card.hive and other.hive == card.hive]
        return [card, *(other for other in hive if other.id != card.id)]

    def processes(self, root: Sysroot, cards: list[Device]) -> list[int] | None:
        """Those that compute on these cards, or None if only their open files can tell."""
        return None

    def reset(self, root: Sysroot, card: Device) -> None:
        raise NodeFaultError("cgdev knows no reset for this driver")

    def has_booted(self, root: Sysroot, cards: list[Device]) -> bool:
        return True


def read_each(
    driver: str, cards: list[Device], read: Callable[[Device], Health]
) -> dict[str, Health]:
    """For health that is in sysfs files, whose reads go to the card and can hang with it."""

    def ask(some: list[Device]) -> list[object]:
        replies: list[object] = []
        for card in some:
            try:
                replies.append(read(card))
            except OSError as error:
                replies.append(cause_with_path(error))
        return replies

    def health(reply: Any) -> Health:
        return Health(reply[0], tuple(reply[1]), reply[2])

    return from_replies(
        driver, cards, forked.call_for_each(driver, ask, cards, SYSFS_SECONDS), health
    )


def from_replies(
    library: str, cards: list[Device], replies: list[Any], judge: Callable[[Any], Health]
) -> dict[str, Health]:
    """A reply is an error's text, None where the library hung on that card alone, or its facts."""

    def health(reply: Any) -> Health:
        if reply is None:
            return Health("pre-isolated", ("no-answer",), f"{library} hangs or crashes on it")
        return Health("unknown", (), reply) if isinstance(reply, str) else judge(reply)

    return {card.id: health(reply) for card, reply in zip(cards, replies)}


def drm_files(root: Sysroot, directory: str) -> list[DeviceNode]:
    """The render node, then the card node."""
    return root.class_files(f"{directory}/drm", "/dev/dri", "card", "renderD")[::-1]


def verbs_files(root: Sysroot, directory: str) -> list[DeviceNode]:
    return root.class_files(f"{directory}/infiniband_verbs", "/dev/infiniband", "uverbs")


def positions(held: Sequence[Device], visible: Sequence[Device]) -> str:
    """The indexes that a runtime gives `held` when it counts `visible` from 0."""
    wanted = {device.id for device in held}
    return ",".join(str(index) for index, device in enumerate(visible) if device.id in wanted)


def numbered(devices: Sequence[Device]) -> list[Device]:
    """Give the working devices the vendor indexes 0, 1, ..., as a tool that counts them does."""
    indexes = iter(range(len(devices)))
    return [d._replace(vendor_index=next(indexes)) if d.working else d for d in devices]
