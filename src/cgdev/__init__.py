"""Give each batch job its own GPUs, NPUs and RDMA adapters, and have the kernel enforce it."""

from cgdev.api import Job, Node
from cgdev.devices import Device, DeviceNode, Health
from cgdev.errors import (
    BadInputError,
    BusyError,
    CgdevError,
    CgdevWarning,
    ConfigError,
    NeedsRootError,
    NodeFaultError,
)
from cgdev.findings import Finding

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
