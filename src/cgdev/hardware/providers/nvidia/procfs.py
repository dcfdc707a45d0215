"""Reads the driver's information on each GPU from procfs.

From release 535 to 580 a read takes the driver's global lock, and cannot be interrupted. The lock
is held for seconds while a GPU is attached, and forever by a GPU that hangs. So a child reads the
files, and a job's start uses the cached text for as long as a file is unchanged.
"""

from __future__ import annotations

import os
import time

from cgdev.hardware.sysroot import Content, Sysroot

DIRECTORY = "/proc/driver/nvidia"
# The resolution of a file's times. A file that is younger than this may change again unnoticed.
TICK_NS = 10_000_000


def path_of(address: str) -> str:
    return f"{DIRECTORY}/gpus/{address}/information"


def information(root: Sysroot, addresses: list[str]) -> dict[str, Content]:
    """Each GPU's information file, by PCI address. A GPU that gives no answer is left out."""
    started, stamps = time.time_ns(), {address: _stamp(root, address) for address in addresses}
    kept = (root.load_cache("nvidia") if addresses else None) or {}
    usable = kept if root.pace == "quick" else {}
    found: dict[str, Content] = {address: None for address in addresses if not stamps[address]}
    found.update({a: text for a, (stamp, text) in usable.items() if stamps.get(a) == stamp})
    if wanted := {address: [path_of(address)] for address in addresses if address not in found}:
        # For a card that is off the bus, driver 535 can spin forever while it holds its lock.
        read = root.read_in_child("nvidia", wanted, skip_dead=True)
        found.update({address: content for address, (content,) in read.items()})
        lasting = {
            address: [stamps[address], text]
            for address, text in found.items()
            # Question marks stand for a UUID that the driver does not know yet.
            if isinstance(text, str)
            and "GPU-?" not in text
            and stamps[address][1] < started - TICK_NS
        }
        if lasting != kept:
            root.save_cache("nvidia", lasting)
    return found


def _stamp(root: Sysroot, address: str) -> list[int]:
    """Identifies the file, which the driver creates anew when it reloads or rebinds a card."""
    try:
        status = os.stat(root.path(path_of(address)))
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [status.st_ino, status.st_ctime_ns]
