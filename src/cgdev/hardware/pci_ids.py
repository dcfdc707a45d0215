"""Names for `list --all`, from the system's pci.ids where it has one."""

from __future__ import annotations

import os

LOCATIONS = ("/usr/share/hwdata/pci.ids", "/usr/share/misc/pci.ids", "/usr/share/pci.ids")


def look_up(ids: set[tuple[int, int]]) -> dict[tuple[int, int], tuple[str | None, str | None]]:
    wanted = {f"{vendor:04x}" for vendor, _ in ids}
    names: dict[str, str] = {}
    path = next((path for path in LOCATIONS if os.access(path, os.R_OK)), os.devnull)
    with open(path, encoding="utf-8", errors="replace") as file:
        vendor = None
        for line in file:
            if line[:4] in wanted:
                vendor = line[:4]
                names[vendor] = line[4:].strip()
            elif line[0] not in "\t#\n":
                vendor = None
            elif vendor and line[0] == "\t" and line[1:2] != "\t":
                names[f"{vendor}:{line[1:5]}"] = line[5:].strip()
    return {(v, d): (names.get(f"{v:04x}"), names.get(f"{v:04x}:{d:04x}")) for v, d in ids}
