"""Tells one machine from another. The host name cannot: a disk image may keep or change it."""

import zlib
from contextlib import suppress

from cgdev.hardware.sysroot import Sysroot

FIRMWARE = {
    "uuid": "/sys/class/dmi/id/product_uuid",
    "product": "/sys/class/dmi/id/product_name",
    "system": "/proc/device-tree/system-id",
}
# A disk image may contain the machine id too, so it is used only if the firmware gives no id.
SYSTEMD = {"machine-id": "/etc/machine-id"}


def of(root: Sysroot) -> dict[str, int]:
    """Checksums of the ids that the caller can read. They are public, but the UUID is root's."""
    return _read(root, FIRMWARE) or _read(root, SYSTEMD)


def _read(root: Sysroot, paths: dict[str, str]) -> dict[str, int]:
    found = {}
    for key, path in paths.items():
        with suppress(OSError):
            # Linux has spelt the UUID in both cases.
            if text := root.text(path):
                found[key] = zlib.crc32(ascii(text.lower()).encode())
    return found
