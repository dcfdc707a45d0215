"""The order of a node's GPUs under AutoDetect, for when `slurmd -G` gives no answer.

slurmd matches the detected GPUs with the configured ones, in the order of their files' names. If it
used a vendor's library to detect the GPUs, it then sorts them as that library does.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from cgdev.errors import ConfigError, NodeFaultError
from cgdev.hardware.inventory import Inventory
from cgdev.model.devices import Device
from cgdev.schedulers.slurm.conf import REMEDY, Release, Slot

Files = tuple[str, ...]

# Before this release, partitions were sorted in among the whole cards.
PARTITIONS_LAST = (23, 2, 7)


def order(
    mode: str, configured: list[Slot], inventory: Inventory, release: Callable[[], Release]
) -> list[Slot]:
    try:
        providers = [p for p in inventory.providers.values() if mode in p.gres_autodetect]
        detected = _detected(inventory, {provider.family for provider in providers})
        if not detected:
            raise ValueError("cgdev knows of no device here that it finds")
        if any(device.card for device in detected.values()) and release() < PARTITIONS_LAST:
            raise ValueError("before 23.02.7, Slurm sorts partitions in no way that is known")
        chosen = _by_name(_chosen(configured, detected))
    except ValueError as error:
        raise ConfigError(
            f"slurmd -G gave no answer, and cgdev cannot tell the order of the GPUs under "
            f"AutoDetect={mode}: {error}. Set AutoDetect=off; {REMEDY}"
        ) from None

    def place(files: Files) -> tuple[bool, int]:
        device = detected[files]
        return (True, 0) if device.card else (False, device.vendor_index or 0)

    is_sorted = providers[0].gres_autodetect[mode] == "vendor"
    return [Slot(None, files) for files in (sorted(chosen, key=place) if is_sorted else chosen)]


def _detected(inventory: Inventory, families: set[str]) -> dict[Files, Device]:
    detected = {}
    for device in (device for device in inventory.devices if device.family in families):
        if device.nodes and device.vendor_index is not None:
            files = inventory.providers[device.family].main_files(device)
            detected[tuple(node.path for node in files)] = device
        elif device.has_worked:
            raise NodeFaultError(
                f"{device.name} is {device.state} ({device.reason}), "
                "so cgdev cannot tell how AutoDetect has numbered the others"
            )
    return detected


def _chosen(configured: list[Slot], detected: dict[Files, Device]) -> list[Files]:
    spare = _by_name(detected)
    # If every GPU is counted, ignore the types, since a partition's type is not always known.
    if len(configured) in (0, len(spare)) and not any(slot.files for slot in configured):
        return spare
    chosen = []
    for slot in sorted(configured, key=lambda slot: not slot.files):
        fitting = (f for f in spare if slot.files in ((), f) and _has_type(detected[f], slot.type))
        if (files := next(fitting, None)) is None:
            wanted = " ".join(filter(None, (slot.type, *slot.files))) or "the count in slurm.conf"
            raise ValueError(f"none of the {len(detected)} is left for {wanted}")
        chosen.append(files)
        spare.remove(files)
    return chosen


def _has_type(device: Device, kind: str | None) -> bool:
    return (kind or "") in device.model.lower().replace(" ", "_")


def _by_name(all_files: Iterable[Files]) -> list[Files]:
    def natural(files: Files) -> list[str]:
        parts = re.split(r"([0-9]+)", ",".join(files))
        return [part.zfill(20) if part.isdecimal() else part for part in parts]

    return sorted(all_files, key=natural)
