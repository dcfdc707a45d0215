"""What a family of devices must tell cgdev. Every answer is plain data.

A new family needs little of it: `family`, `kind`, `vendor` and `pci_drivers`, the majors to
withhold in `drivers` or `fixed_majors`, and the methods `claims`, `nodes` and `variables`. Then
add it to `registry.BUILT_IN`. intel.py is such a family. All the rest has a default.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Union

from cgdev.config import Config
from cgdev.errors import NodeFaultError, cause_with_path
from cgdev.hardware.sysroot import Sysroot
from cgdev.model.devices import Device, DeviceNode, Health, Kind, PciFunction, PlacementRule

if TYPE_CHECKING:
    from cgdev.hardware.providers.runtimes import Runtime

DRM_MAJOR = 226
INFINIBAND_MAJOR = 231
ACCEL_MAJOR = 261
RENDER_FILES = {"/dev/dri/renderD{index}": range(128, 256)}
VGA = 0x0300
SYSFS_SECONDS = 10
# A card's health, or why there is no means to read it.
Reading = Union[Health, str]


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
        # And here it puts the ids of the devices that a job should not get without it.
        self.needs_vendor_scan: set[str] = set()

    def record_of(self, device: Device) -> Device | None:
        """By its card's own id, or if either has none, by its place."""
        uuid = device.card_uuid or device.uuid
        by_id = (card for card in self.recorded if uuid and card.uuid == uuid)
        by_place = (c for c in self.recorded if c.id == device.card_id and not (uuid and c.uuid))
        return next(by_id, None) or next(by_place, None)


class DriverFiles(NamedTuple):
    """What a container needs beside its devices' own files. The keys are paths in the container."""

    nodes: dict[str, DeviceNode]
    # The paths on the host, which are mounted read-only.
    mounts: dict[str, str]
    # The directories that go in front of LD_LIBRARY_PATH.
    libraries: list[str]
    variables: Mapping[str, str] = {}


class Provider:
    family: str
    kind: Kind
    vendor: str
    # Names in /proc/devices. No file on their majors is open to a job that was not given it.
    drivers: tuple[str, ...] = ()
    # Fixed majors, withheld even before the driver loads, on a node that has such a card.
    fixed_majors: tuple[int, ...] = ()
    # The names that its leased files can have, for a config that is checked with no hardware.
    # Each number is also a minor on the first fixed major, if there is one.
    leased_files: Mapping[str, range] = {}
    # The drivers that its PCI functions are bound to.
    pci_drivers: tuple[str, ...] = ()
    # The Flags= value of its lines in Slurm's gres.conf.
    gres_flags: str | None = None
    # The values of its AutoDetect that find this family, and how Slurm then sorts the devices:
    # by their vendor indexes ("vendor"), or by the names of their files ("file").
    gres_autodetect: Mapping[str, str] = {}
    # By the SwitchType under which Slurm gives each job a file of its own, that file's driver.
    gres_switches: Mapping[str, str] = {}
    # The variables by which a job tells a container runtime of its own to add the driver.
    container_variables: tuple[str, ...] = ()
    # The shared files without which no program can use these devices.
    needed_paths: tuple[str, ...] = ()
    # The container runtimes that can run these devices.
    runtimes: tuple[str, ...] = ("runc", "crun")
    # The trusted profile: patterns for the driver's files, and those of them that hold libraries.
    mounts: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    # What a CDI spec sets for every container.
    cdi_variables: Mapping[str, str] = {}
    # Whether the site's config describes it.
    is_configured = False
    # Whether `reset` does anything.
    can_reset = False
    # Whether `health` is quick enough for `check`. If not, that goes by the timer's marks.
    has_quick_health = True
    # Whether the driver makes a device file only when it is first used.
    makes_files_late = False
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
            socket=function.socket,
            notes={
                **({"links": list(function.links)} if function.links else {}),
                **({"has_outputs": True} if function.class_id == VGA else {}),
            },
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

    def comes_and_goes(self, card: Device) -> bool:
        """Is this recorded card taken away and put back in the normal running of its host?"""
        return False

    def withheld_majors(self, root: Sysroot, present: bool) -> set[int]:
        """Asked apart from `discover`, so that a family that fails there stays denied."""
        return {*root.majors(*self.drivers), *(self.fixed_majors if present else ())}

    def control_files(self, root: Sysroot) -> list[DeviceNode]:
        """The files that every job with one of these devices needs as well."""
        return []

    def reserved_files(self, root: Sysroot, functions: list[PciFunction]) -> list[DeviceNode]:
        """Files that reach an accelerator, though no device may own them: a split card's, say."""
        return []

    def complaints(self, root: Sysroot, held: list[Device], every: list[Device]) -> list[str]:
        """What an administrator should know about a job that has these of the family's devices."""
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

    def path_in_container(self, node: DeviceNode) -> str:
        """Where a container must have one of a device's own files."""
        return node.path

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

    def try_start(self, root: Sysroot, card: Device) -> bool | None:
        """Have the driver start a card, as its first user would. None if that tells nothing."""
        return None

    # The rest is never called at a job's start. It is given whole cards, and may raise anything.

    def health(self, root: Sysroot, cards: list[Device]) -> Mapping[str, Reading]:
        """What the driver knows of each of these working cards, by id.

        A healthy card's message is advice, which `check` passes on.
        """
        return {card.id: "its driver tells no health that cgdev can read" for card in cards}

    def driver_of(self, root: Sysroot, device: Device) -> tuple[str | None, str | None]:
        """Its driver's name and version. One that came with the kernel has the kernel's."""
        driver = device.pci and root.driver(device.directory)
        version = driver and root.text(f"{device.directory}/driver/module/version")
        return driver, version or (driver and root.text("/proc/sys/kernel/osrelease"))

    def config_trials(self) -> list[Callable[[], object]]:
        """Calls that raise ConfigError if a file that the config names for it is of no use."""
        return []

    def compute_runtime(self) -> Runtime | None:
        """The vendor's library by which `selftest` uses a device."""
        return None

    def is_virtual(self, card: Device) -> bool:
        return "VF" in card.model.split()

    def reset_group(self, root: Sysroot, card: Device, cards: list[Device]) -> list[Device]:
        """Those of the family's `cards` that this one's reset takes down. It goes to the first."""
        hive = [other for other in cards if card.hive and other.hive == card.hive]
        return [card, *(other for other in hive if other.id != card.id)]

    def processes(self, root: Sysroot, cards: list[Device]) -> list[int] | None:
        """Those that compute on these cards, or None if only their open files can tell."""
        return None

    def is_helper(self, pid: int) -> bool:
        """Is this a server of the vendor's, which keeps a card open only for its clients?"""
        return False

    def reset(self, root: Sysroot, group: list[Device]) -> None:
        raise NodeFaultError("cgdev knows no reset for this driver")

    def has_booted(self, root: Sysroot, cards: list[Device]) -> bool:
        return True


def read_each(
    root: Sysroot, driver: str, cards: list[Device], read: Callable[[Device], Reading]
) -> dict[str, Reading]:
    """For health that is in sysfs files, whose reads go to the card and can hang with it."""
    by_id = {card.id: card for card in cards}

    def ask(identity: str) -> Reading:
        try:
            return read(by_id[identity])
        except OSError as error:
            return Health("unknown", (), cause_with_path(error))

    def reading(reply: Any) -> Reading:
        return reply if isinstance(reply, str) else Health(reply[0], tuple(reply[1]), reply[2])

    replies = root.ask_each(driver, lambda: ask, [*by_id], SYSFS_SECONDS)
    return {
        i: reading(replies[i]) if i in replies else no_answer(root, driver, replies) for i in by_id
    }


def no_answer(root: Sysroot, library: str, replies: Mapping[str, Any]) -> Health:
    """The card is to blame only if it has had its full time, and others have answered."""
    if replies and root.pace != "brief":
        return Health("pre-isolated", ("no-answer",), f"{library} hangs or crashes on it")
    return Health("unknown", (), f"{library} gave no answer in time, or crashed")


def silent(card: Device, what: str) -> Device:
    """It may only be slow, so it keeps its place, and a request for it is told to try again."""
    return card._replace(state="busy", reason=f"{what} gives no answer", is_silent=True)


def off_the_bus(card: Device) -> Device:
    reason = "it has fallen off the bus: its config space reads all ones"
    return card.broken(reason)._replace(is_silent=False)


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
