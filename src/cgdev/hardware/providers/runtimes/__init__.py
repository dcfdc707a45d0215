"""The parts of the vendors' compute runtimes that `cgdev selftest` needs. No SDK is required.

Each runtime is used once, in a child that then exits, so none frees what it allocates.
"""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import cffi

from cgdev.errors import NodeFaultError
from cgdev.model.devices import Device, pci_address


class AbsentError(NodeFaultError):
    """No working library is installed."""


class Seen(NamedTuple):
    """One device, as its runtime identifies it."""

    pci: str | None = None
    # In hexadecimal digits alone.
    uuid: str | None = None
    minor: int | None = None

    def __str__(self) -> str:
        words = self.pci, self.uuid, None if self.minor is None else f"physical id {self.minor}"
        return " ".join(filter(None, words)) or "a device that it does not name"


class Runtime:
    name: str
    # The first of these libraries that loads is used.
    libraries: tuple[str, ...]
    declarations: str
    # The statuses that mean that there is no device.
    no_device: tuple[int, ...]
    status_format = "d"

    def __init__(self) -> None:
        self.ffi = cffi.FFI()
        self.ffi.cdef(f"{self.declarations} void *dlopen(const char *, int); char *dlerror(void);")
        self.library: Any = None

    def load(self) -> None:
        # Call dlopen directly: for a name that it cannot find, cffi runs ldconfig and a compiler.
        libc, failures = self.ffi.dlopen(None), []
        dlopen, dlerror = libc.dlopen, libc.dlerror  # type: ignore[attr-defined]
        for name in self.libraries:
            if handle := dlopen(os.fsencode(name), os.RTLD_NOW):
                self.library = self.ffi.dlopen(handle)
                return
            failures.append(os.fsdecode(self.ffi.string(dlerror())))
        # Prefer the error of a library that exists but lacks a dependency to "not found".
        own = (said for said in failures if not said.startswith(self.libraries))
        raise AbsentError(next(own, failures[0]))

    def devices(self) -> list[Seen]:
        """Start the runtime, and list what this process can use."""
        raise NotImplementedError

    def round_trip(self, sent: Any, received: Any, size: int) -> None:
        """Copy one buffer into the memory of the first device, and from there into the other."""
        raise NotImplementedError

    def compare(self, seen: Seen, device: Device) -> tuple[str, bool] | None:
        """The property by which the two devices can be compared, and whether they agree on it."""
        return ("address", seen.pci == device.pci) if seen.pci else None

    def call(self, function: str, *arguments: Any) -> None:
        self.require(function, getattr(self.library, function)(*arguments))

    def finds(self, function: str, *arguments: Any) -> bool:
        """Make a call, and return False if its status says that there is no device."""
        status = getattr(self.library, function)(*arguments)
        if status not in self.no_device:
            self.require(function, status)
        return status not in self.no_device

    def offers(self, function: str, *arguments: Any) -> bool:
        """Make a call that an older library lacks or some models refuse. Return if it worked."""
        return hasattr(self.library, function) and not getattr(self.library, function)(*arguments)

    def require(self, function: str, status: int) -> None:
        if status:
            raise NodeFaultError(f"{function} returned {status:{self.status_format}}")

    def address(self, text: Any) -> str | None:
        return pci_address(os.fsdecode(self.ffi.string(text)))
