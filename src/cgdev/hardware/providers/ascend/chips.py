"""Which Ascend chip is behind which PCI function, from the driver's sysfs table."""

from __future__ import annotations

import re
from typing import NamedTuple

from cgdev.hardware.sysroot import Sysroot
from cgdev.model.devices import Device, PciFunction

TABLE = "devdrv_sysfs_bdf_to_devid"
# Old drivers print "c1:00.0 ---> 0". New ones print "c1:00.0  0  0": the physical id, then the
# id that the chip had when it was probed.
ROW = r"(?im)^\s*([\da-f]{2}:[\da-f]{2}\.\d)[ \t]+(?:--->[ \t]*)?(\d+)(?:[ \t]+(\d+))?[ \t]*$"


class Chip(NamedTuple):
    physical_id: int
    pci: str | None
    model: str = ""


def from_record(cards: list[Device]) -> list[Chip]:
    return [
        Chip(card.details["physical_id"], card.pci, card.model.removesuffix(" vNPU"))
        for card in cards
        if "physical_id" in card.details
    ]


def from_sysfs(root: Sysroot, functions: list[PciFunction]) -> list[Chip] | None:
    """Read the table, which is the same below every NPU. None means that there is none."""
    table = _table(root, functions)
    if table is None:
        return None
    rows = [
        (address.lower(), int(physical), int(probed or physical))
        for address, physical, probed in re.findall(ROW, table)
    ]
    if not rows or len({physical for _, physical, _ in rows}) < len(rows):
        raise ValueError(f"{TABLE} does not list each chip once: {table[:80]!r}")

    chips: list[Chip] = []
    for function in functions:
        mine = [row for row in rows if function.address.endswith(f":{row[0]}")]
        # The table has no PCI domain. Where domains share an address, dev_id tells them apart.
        short = function.address.partition(":")[2]
        shared = sum(other.address.endswith(f":{short}") for other in functions) > 1
        if len(mine) > 1 or shared:
            mine = _rows_of(root, function, mine, shared)
        chips += [Chip(physical, function.address) for _, physical, _ in mine]
    return chips


def _table(root: Sysroot, functions: list[PciFunction]) -> str | None:
    failure = None
    # Each read writes a line to the driver's log, so stop at the first copy that answers.
    for function in functions:
        try:
            if text := root.text(f"{function.directory}/{TABLE}"):
                return text
        except OSError as error:
            failure = error
    if failure:
        raise failure
    return None


def _rows_of(
    root: Sysroot, function: PciFunction, rows: list[tuple[str, int, int]], shared: bool
) -> list[tuple[str, int, int]]:
    """The function's rows. dev_id names one of its chips, and two chips are probed in a row.

    This is needed even if no other function `shared` the address: a lost one may have left rows.
    """
    named = root.text(f"{function.directory}/dev_id")
    if named is None or not rows:
        return [] if shared else rows
    count = int(root.text(f"{function.directory}/davinci_dev_num") or (1 if shared else len(rows)))
    rows = sorted(rows, key=lambda row: row[2])
    groups = (rows[start : start + count] for start in range(0, len(rows), count))
    return next((group for group in groups if int(named) in [row[2] for row in group]), [])
