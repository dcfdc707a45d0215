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

if TYPE_CHECKING:
    from cgdev.api import Job, Node
    from cgdev.model.findings import Finding
    from cgdev.public import Device, DeviceNode, Health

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
    """Load the library at first use. Hooks import this package, and do not need the library."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cgdev import api, public

    return getattr(api if hasattr(api, name) else public, name)
