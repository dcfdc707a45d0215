"""Give each batch job its own GPUs, NPUs and RDMA adapters, and have the kernel enforce it."""

from typing import TYPE_CHECKING

from cgdev.errors import (
    BadInputError,
    BusyError,
    CgdevError,
    CgdevWarning,
    ConfigError,
    NeedsRootError,
    NodeFaultError,
)
from cgdev.model.devices import Device, DeviceNode, Health
from cgdev.model.findings import Finding

if TYPE_CHECKING:
    from cgdev.api import Job, Node

__version__ = "0.1.0"

__all__ = [
    "BadInputError",
    "BusyError",
    "CgdevError",
    "CgdevWarning",
    "ConfigError",
    "Device",
    "DeviceNode",
    "Finding",
    "Health",
    "Job",
    "NeedsRootError",
    "Node",
    "NodeFaultError",
]


def __getattr__(name: str) -> object:
    """Hooks import this package, and have no use for the library."""
    if name not in ("Job", "Node"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cgdev import api

    return getattr(api, name)
