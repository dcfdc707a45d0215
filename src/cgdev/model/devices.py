"""Devices, their health, and a request for some."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, get_args

from cgdev.system import serial

PCI_BUS = "/sys/bus/pci/devices"
VIRTUAL = "/sys/devices/virtual"
Kind = Literal["gpu", "npu", "other", "rdma"]
KINDS: tuple[Kind, ...] = get_args(Kind)
NOUNS = {"gpu": "GPU", "npu": "NPU", "rdma": "RDMA adapter", "other": "other device"}
State = Literal["missing", "unusable", "resetting", "offline", "leased", "busy", "free", "excluded"]
STATES: tuple[State, ...] = get_args(State)
# What a device is for. A count means the first; a GPU inside the CPU, or the display's, only on
# a node that has no other. No job gets the last two, which the hardware and the site set apart.
Role = Literal["compute", "integrated", "display", "management", "excluded"]
# From the best to the worst.
Level = Literal[
    "healthy",
    "not-handled",
    "sub-healthy",
    "unknown",
    "restart-request",
    "restart-job",
    "restart-when-free",
    "restart-device",
    "pre-isolated",
    "isolated",
]
LEVELS: tuple[Level, ...] = get_args(Level)
IN_SERVICE = LEVELS[: LEVELS.index("unknown")]
RESTART_LEVELS = tuple(level for level in LEVELS if level.startswith("restart-"))


class DeviceNode(NamedTuple):
    """A character device. `path` is as a job sees it, never below a sysroot."""

    path: str
    major: int
    minor: int


class PciFunction(NamedTuple):
    address: str
    class_id: int
    vendor: int
    device: int
    subvendor: int = 0
    subdevice: int = 0
    numa: tuple[int, ...] = ()
    # From the host bridge down to the port that the function hangs on.
    bridges: tuple[str, ...] = ()
    socket: int | None = None
    # These three come from an XML file alone. On a node, sysfs is asked each time.
    label: str | None = None
    verbs: tuple[str, ...] = ()
    links: tuple[str, ...] = ()

    @property
    def directory(self) -> str:
        return f"{PCI_BUS}/{self.address}"


class Device(NamedTuple):
    """A card, a chip or a partition: the smallest thing that a job can be given.

    The attributes that `as_json` reports are public. The rest are cgdev's own.
    """

    # Its place, most often its address, which leases refer to. After a reboot it may be another's.
    id: str
    family: str
    kind: Kind
    vendor: str
    model: str
    pci: str | None
    name: str = ""
    uuid: str | None = None
    numa: tuple[int, ...] = ()
    nodes: tuple[DeviceNode, ...] = ()
    state: State = "free"
    reason: str | None = None
    jobs: tuple[str, ...] = ()
    # For each of those jobs, its user, and the number that the device has inside it.
    users: tuple[str | None, ...] = ()
    job_indexes: tuple[int | None, ...] = ()
    # The number that the vendor's tool shows on the host. It is not the minor.
    vendor_index: int | None = None
    # A family's further facts, as JSON values: an adapter's ports, for example.
    details: Mapping[str, Any] = {}

    # False for what is never leased: a shared adapter, or a function that is no accelerator.
    exclusive: bool = True
    # For a partition, the id of its card, its place there, and the card's own UUID.
    card: str | None = None
    partition: tuple[int, ...] = ()
    card_uuid: str | None = None
    # Where the files of a card that has stopped working were, so that it is still known by them.
    former_paths: tuple[str, ...] = ()
    # For a card that does not work: it once did here, so it is not left out on purpose.
    has_worked: bool = False
    bridges: tuple[str, ...] = ()
    # Devices of one hive have direct links to each other.
    hive: str | None = None
    socket: int | None = None
    role: Role = "compute"
    # What its card is known by across reboots: the card's own id, or else its place.
    card_identity: str = ""
    # Its driver has not answered in time, so all that is known of it is from the record.
    is_silent: bool = False
    # What its provider has learned, as JSON values. The record keeps each until it is learned
    # again. "links" holds the addresses that its direct links lead to.
    notes: Mapping[str, Any] = {}

    @staticmethod
    def stored_fields() -> list[str]:
        """What the state files keep: enough to list it after it is gone."""
        identity = ["id", "name", "family", "kind", "vendor", "model", "pci", "uuid", "card"]
        return [*identity, "numa", "nodes", "vendor_index", "details", "notes", "card_identity"]

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def card_id(self) -> str:
        """Its own id, or for a partition its card's."""
        return self.card or self.id

    @property
    def identity(self) -> str:
        """What its marks refer to. A partition's extends its card's."""
        return (self.card_identity or self.card_id) + self.id.removeprefix(self.card_id)

    @property
    def own_id(self) -> str | None:
        """Its card's, if that is known."""
        return None if self.card_identity in ("", self.card_id) else self.card_identity

    def is_on_card_of(self, other: Device) -> bool:
        if self.own_id and other.own_id:
            return self.own_id == other.own_id
        return self.card_id == other.card_id

    def at(self, card_id: str) -> Device:
        """With its card in another place."""
        part = self.id.removeprefix(self.card_id)
        return self._replace(id=card_id + part, card=self.card and card_id)

    @property
    def spellings(self) -> set[str]:
        """All that a person may call it by, in lower case. Some stand for its whole card."""
        words = {self.id, self.name, self.card_name, self.pci, self.uuid, self.card_uuid}
        words |= {self.card_identity, self.details.get("interface")}
        words.update(self.details.get("functions", ()))
        return {word.lower() for word in words | {node.path for node in self.nodes} if word}

    @property
    def card_name(self) -> str:
        return self.name.partition(".")[0]

    @property
    def directory(self) -> str:
        """Where sysfs has its class devices. Those with no parent are all in one place."""
        return f"{PCI_BUS}/{self.pci}" if self.pci else VIRTUAL

    @property
    def function_directories(self) -> list[str]:
        """Those of all of its PCI functions."""
        addresses = self.details.get("functions", [self.pci] if self.pci else [])
        return [f"{PCI_BUS}/{address}" for address in addresses]

    @property
    def working(self) -> bool:
        return self.state not in ("missing", "unusable")

    @property
    def in_service(self) -> bool:
        return self.state in ("leased", "busy", "free")

    @property
    def is_for_jobs(self) -> bool:
        return self.role not in ("management", "excluded")

    def unusable(self, reason: str) -> Device:
        return self._replace(state="unusable", reason=reason)

    def broken(self, reason: str) -> Device:
        """Unusable in a way that no one intends, even if it has never been seen to work."""
        return self._replace(state="unusable", reason=reason, has_worked=True)

    def in_doubt(self, reason: str) -> Device:
        """While a state file cannot be read, no new job gets an accelerator."""
        is_offered = self.exclusive and self.in_service
        return self._replace(state="offline", reason=reason) if is_offered else self

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "vendor": self.vendor,
            "model": self.model,
            "pci": self.pci,
            "uuid": self.uuid,
            "numa": list(self.numa),
            "state": self.state,
            "reason": self.reason,
            "jobs": list(self.jobs),
            "users": list(self.users),
            "job_indexes": list(self.job_indexes),
            "nodes": [{"path": n.path, "major": n.major, "minor": n.minor} for n in self.nodes],
            "vendor_index": self.vendor_index,
            "details": dict(self.details),
        }


def counted(count: int, kind: str) -> str:
    return f"{count} {NOUNS[kind]}{'' if count == 1 else 's'}"


def countable(devices: Iterable[Device]) -> list[Device]:
    """Those that a count means."""
    offered = [device for device in devices if device.is_for_jobs]
    with_compute = {device.kind for device in offered if device.role == "compute"}
    return [d for d in offered if d.role == "compute" or d.kind not in with_compute]


def identities(cards: Iterable[Device]) -> dict[str, str]:
    """By its id, what each card is known by. An id that two cards give is that of neither."""
    own = {card.card_id: card.card_uuid if card.card else card.uuid for card in cards}
    times = Counter(own.values())
    # A place that is made from the card's own id is as good, and cannot be another family's.
    return {i: u if u and times[u] == 1 and not i.endswith(f"/{u}") else i for i, u in own.items()}


def follower(devices: Iterable[Device]) -> Callable[[Device], Device]:
    """A function that gives a leased device the id that it has among these devices.

    A rescan of the bus can move a card. One whose place is another's by now gets an id of its own.
    """
    cards = {device.card_id: device for device in devices}
    places = {card.own_id: place for place, card in cards.items() if card.own_id}

    def follow(leased: Device) -> Device:
        place = places.get(leased.own_id or "", leased.card_id)
        if not cards.get(place, leased).is_on_card_of(leased):
            place = f"lost/{leased.own_id}"
        return leased if place == leased.card_id else leased.at(place)

    return follow


def whole_cards(devices: list[Device]) -> list[Device]:
    """The devices, with one card in place of its partitions, which has all of their files."""
    cards: dict[str, Device] = {}
    for device in devices:
        if device.card is None:
            cards[device.id] = device
            continue
        own = device._replace(id=device.card, name=device.card_name, uuid=device.card_uuid)
        card = cards.get(device.card, own)
        nodes = tuple(dict.fromkeys([*card.nodes, *device.nodes]))
        card = card if card.is_for_jobs else own
        cards[device.card] = card._replace(nodes=nodes, card=None, partition=())
    return list(cards.values())


def joined(messages: Iterable[str | None]) -> str:
    """Several sources can say the same of a card, and each clause is kept once."""
    clauses = (clause for message in messages if message for clause in message.split("; "))
    return "; ".join(dict.fromkeys(clauses))


class Health(NamedTuple):
    level: Level
    # The vendor's codes, or cgdev's own names for counters, such as "pci-fatal=1".
    codes: tuple[str, ...] = ()
    # In JSON these keys stand beside a device's, which has a "reason" and "details".
    message: str | None = None

    @classmethod
    def worst(cls, parts: list[Health]) -> Health:
        level = LEVELS[max((LEVELS.index(part.level) for part in parts), default=0)]
        message = joined(part.message for part in parts)
        return cls(level, tuple(code for part in parts for code in part.codes), message or None)

    @property
    def in_service(self) -> bool:
        return self.level in IN_SERVICE

    @property
    def summary(self) -> str:
        return ", ".join(filter(None, (self.message, *self.codes)))

    def as_json(self) -> dict[str, Any]:
        return {"level": self.level, "codes": list(self.codes), "message": self.message}


def load_device(kept: dict[str, Any]) -> Device:
    nodes = tuple(serial.load(DeviceNode, node) for node in kept["nodes"])
    device = serial.load(Device, kept, numa=tuple(kept["numa"]), nodes=nodes)
    number = device.card_name[-1:]
    if device.kind not in KINDS or not (number.isascii() and number.isdecimal()):
        raise ValueError(f"no device has the name {device.name!r} and the kind {device.kind!r}")
    return device


class Request(NamedTuple):
    """What a job asks for. Named devices come on top of the counts."""

    gpus: int = 0
    npus: int = 0
    nics: int = 0
    model: str | None = None
    rdma: bool = False
    # As a person names them. A card's name or address stands for all of its parts.
    devices: tuple[str, ...] = ()
    # Each of these is exactly one device.
    ids: tuple[str, ...] = ()

    @property
    def may_want_accelerators(self) -> bool:
        return bool(self.gpus or self.npus or self.devices or self.ids)

    def count_of(self, kind: str) -> int:
        return {"gpu": self.gpus, "npu": self.npus, "rdma": self.nics}.get(kind, 0)


class Pool(NamedTuple):
    """Devices of which a vendor's rule lets a job take any. A lower rank is preferred."""

    ids: frozenset[str]
    rank: int = 0


class PlacementRule(NamedTuple):
    """A vendor's limit on a request of one size: it must be met from a single pool."""

    text: str
    pools: list[Pool]


def pci_address(text: str) -> str | None:
    """Spell an address as sysfs does, given lspci's or nvidia-smi's form; None if it is none."""
    found = re.fullmatch(r"(?:([\da-f]{1,8}):)?([\da-f]{1,2}):([\da-f]{1,2})\.([0-7])", text, re.I)
    if not found:
        return None
    return format_pci(*(int(part or "0", 16) for part in found.groups()))


def format_pci(domain: int, bus: int, slot: int, function: int) -> str:
    return f"{domain:04x}:{bus:02x}:{slot:02x}.{function:x}"


def pci_order(address: str) -> tuple[int, str]:
    """A sort key that puts domain 10000 after domain ffff."""
    return len(address), address
