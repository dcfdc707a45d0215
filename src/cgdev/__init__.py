"""Give each batch job its own GPUs, NPUs and RDMA adapters, and have the kernel enforce it."""

from cgdev.api import Job, Node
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
