"""The order of a node's GPUs under AutoDetect.

slurmd matches the GPUs that a vendor's library reports with those configured, sorts them by file
name, and then by the library's own order if it has one. Much of that cannot be seen from outside.
So every order that may have come out is worked out, and they must all agree.
"""

import re
from collections.abc import Callable, Iterable

from cgdev.errors import ConfigError, NodeFaultError
from cgdev.hardware.inventory import Inventory
from cgdev.model.devices import Device
from cgdev.schedulers.slurm.conf import REMEDY, Slot

Files = tuple[str, ...]

# Until some time before this release, partitions were sorted in among the whole cards.
PARTITIONS_LAST = 23.11


def order(
    mode: str, configured: list[Slot], inventory: Inventory, release: Callable[[], float]
) -> list[Slot]:
    orders: list[list[Files]] = []
    listed = [slot.files for slot in configured if slot.files]
    try:
        for family, provider in inventory.providers.items():
            sortings = {how for m, how in provider.gres_autodetect.items() if mode in (m, "full")}
            if sortings and any(device.family == family for device in inventory.devices):
                detected = _detected(inventory, family, release)
                chosen = _chosen(configured, detected)
                if "file" in sortings or not _types_fit(configured, detected):
                    orders.append(_by_name(chosen))
                if "vendor" in sortings:
                    cards = [f for f, d in detected.items() if f in chosen and not d.card]
                    orders.append(cards + _by_name(set(chosen) - set(cards)))
                # With no count to go by, slurmd may have taken only the first few by name.
                if not configured:
                    orders.append(_by_name(chosen))
        # A Slurm that was built without the library sorts nothing.
        if listed and len(listed) == len(configured):
            orders.append(listed)
        if not orders:
            raise ValueError("cgdev knows of no device here that it finds")
        if any(other != orders[0] for other in orders):
            spelt = (" ".join(files[-1] for files in each) for each in orders)
            raise ValueError(f"it may be {' or '.join(dict.fromkeys(spelt))}")
    except ValueError as doubt:
        raise ConfigError(
            f"cannot tell the order of the GPUs under AutoDetect={mode}: {doubt}. "
            f"Set AutoDetect=off; {REMEDY}"
        ) from None
    return [Slot(None, files) for files in orders[0]]


def _detected(
    inventory: Inventory, family: str, release: Callable[[], float]
) -> dict[Files, Device]:
    devices = [device for device in inventory.devices if device.family == family]
    for device in devices:
        # One that its driver still counts keeps its place.
        if not device.working and (device.vendor_index is None or not device.nodes):
            raise NodeFaultError(
                f"{device.name} is {device.state} ({device.reason}), "
                "so cgdev cannot tell how AutoDetect has numbered the others"
            )
    devices.sort(key=lambda device: device.vendor_index or 0)
    if any(device.card for device in devices) and release() < PARTITIONS_LAST:
        raise ValueError(
            f"before {PARTITIONS_LAST}, Slurm sorts partitions in no way that is known"
        )
    files = inventory.providers[family].main_files
    return {tuple(node.path for node in files(device)): device for device in devices}


def _chosen(configured: list[Slot], detected: dict[Files, Device]) -> list[Files]:
    """Lines with a file take that GPU. The rest of the count is made up in the order of names."""
    listed = [slot.files for slot in configured if slot.files]
    spare = _by_name(files for files in detected if files not in listed)
    lacking = [slot for slot in configured if not slot.files]
    if not configured or len(lacking) == len(spare):
        return listed + spare
    if len(lacking) > len(spare):
        raise ValueError(f"slurm.conf counts {len(configured)}, but the node has {len(detected)}")
    alike = len({detected[files].model for files in spare}) == 1
    if any(slot.type for slot in lacking) and (not alike or detected[spare[0]].card):
        raise ValueError(f"slurm.conf counts only {len(configured)} of {len(detected)} unlike ones")
    return listed + spare[: len(lacking)]


def _types_fit(configured: list[Slot], detected: dict[Files, Device]) -> bool:
    """A line whose type is no part of its GPU's name is kept, but is not sorted with the rest."""
    return all(
        slot.type in detected[slot.files].model.lower().replace(" ", "_")
        for slot in configured
        if slot.type and slot.files in detected
    )


def _by_name(all_files: Iterable[Files]) -> list[Files]:
    def natural(files: Files) -> list[str]:
        parts = re.split(r"([0-9]+)", ",".join(files))
        return [part.zfill(20) if part.isdecimal() else part for part in parts]

    return sorted(all_files, key=natural)
