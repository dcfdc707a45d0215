"""The library's Device, DeviceNode and Health, with only their documented members.

The model uses named tuples, because dataclasses would make a hook a fifth slower. But json.dumps
and the % operator take a tuple apart, so the library returns these dataclasses.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from cgdev.model import devices


@dataclass(unsafe_hash=True)
class DeviceNode:
    """A character device. `path` is as a job sees it, never below a sysroot."""

    path: str
    major: int
    minor: int


@dataclass(unsafe_hash=True)
class Device:
    """A card, a chip or a partition: the smallest thing that a job can be given."""

    name: str
    kind: devices.Kind
    vendor: str
    model: str
    pci: str | None
    uuid: str | None
    numa: tuple[int, ...]
    state: devices.State
    reason: str | None
    jobs: tuple[str, ...]
    users: tuple[str | None, ...]
    job_indexes: tuple[int | None, ...]
    nodes: tuple[DeviceNode, ...]
    vendor_index: int | None
    details: dict[str, Any] = field(hash=False)
    # The model's id, by which a grant finds exactly this device.
    _id: str = field(repr=False)

    @property
    def in_service(self) -> bool:
        return self.state in ("leased", "busy", "free")

    def as_json(self) -> dict[str, Any]:
        members = {name: value for name, value in asdict(self).items() if name != "_id"}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in members.items()}


@dataclass(unsafe_hash=True)
class Health:
    level: devices.Level
    codes: tuple[str, ...] = ()
    message: str | None = None

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "codes": list(self.codes)}


def published(found: Iterable[devices.Device]) -> list[Device]:
    """Convert the model's devices. Each result has its own copy of `details`."""
    results = []
    for device in found:
        members = {key: getattr(device, key) for key in devices.PUBLIC_FIELDS}
        members["nodes"] = tuple(DeviceNode(*node) for node in device.nodes)
        members["details"] = dict(device.details)
        results.append(Device(**members, _id=device.id))
    return results
