"""Tells one machine from another. The host's name is no guide: an image may keep or change it."""

import zlib
from contextlib import suppress

from cgdev.hardware.sysroot import Sysroot

FIRMWARE = {
    "uuid": "/sys/class/dmi/id/product_uuid",
    "product": "/sys/class/dmi/id/product_name",
    "system": "/proc/device-tree/system-id",
}
# An image may hold this one too, so it counts only where the firmware says nothing.
SYSTEMD = {"machine-id": "/etc/machine-id"}


def of(root: Sysroot) -> dict[str, int]:
    """Checksums of what the caller can read. Every user sees them, but only root the UUID."""
    return _read(root, FIRMWARE) or _read(root, SYSTEMD)


def _read(root: Sysroot, paths: dict[str, str]) -> dict[str, int]:
    found = {}
    for key, path in paths.items():
        with suppress(OSError):
            # Linux has spelt the UUID in both cases.
            if text := root.text(path):
                found[key] = zlib.crc32(ascii(text.lower()).encode())
    return found
