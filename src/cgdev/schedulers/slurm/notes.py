"""What a job's start writes into its lease, so that its steps need neither a scan nor a file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from cgdev.errors import CgdevError, some, warn
from cgdev.hardware.inventory import Inventory
from cgdev.model.devices import Device
from cgdev.plan import environment
from cgdev.schedulers.slurm import question
from cgdev.schedulers.slurm.gres import GPU, NodeGres


def for_steps(
    inventory: Inventory,
    gres: NodeGres,
    leased: set[str],
    named: Mapping[int, Device] | None = None,
    unknown_gpus: Sequence[str] = (),
) -> dict[str, Any]:
    """It is empty if all of the job's tasks get the lease's variables as they are.

    `unknown_gpus` has the files that Slurm gave the job as GPUs, and that lead to no device.
    """
    adapters = {device.id for device in inventory.devices if not device.exclusive}
    held, shared = (environment.Visible.of(inventory, ids).devices for ids in (leased, adapters))
    # Slurm may close some adapters to a task. And among several kinds, UCX_TLS depends on those
    # that the task itself chooses.
    adapters_vary = bool(environment.other_adapters(inventory)) or gres.lists_any(shared)
    # pyxis and enroot read these, and add no driver without them.
    spared = {name for d in held for name in inventory.providers[d.family].container_variables}
    # A node with no accelerator takes nothing from the job, and keeps no notes for it.
    unknown_gpus = () if inventory.is_bare() else unknown_gpus
    if unknown_gpus:
        selection = environment.device_selection(inventory, held, confined=True)
        spared |= {name for name, value in selection.items() if not value}
    if not (held or adapters_vary or spared or unknown_gpus):
        return {}
    known = {device.id: index for index, device in (named or {}).items()}
    main_files = {d.id: len(inventory.providers[d.family].main_files(d)) for d in held + shared}
    return {
        "devices": [{**question.dump_device(d), "main": main_files[d.id]} for d in held + shared],
        "indexes": {**_indexes(gres, [d for d in held if d.id not in known]), **known},
        "adapters_vary": adapters_vary,
        "spared": sorted(spared),
        "slices": gres.has_slices,
        "unknown_gpus": list(unknown_gpus),
    }


def about_unknown_gpus(files: Sequence[str]) -> str:
    return f"Slurm gives {some(files)} as a GPU, but cgdev knows of no GPU there"


def _indexes(gres: NodeGres, held: list[Device]) -> dict[str, int]:
    indexes: dict[str, int] = {}
    ids = {device.id for device in held}
    try:
        for index, slot in enumerate(gres.slots(GPU) if held else []):
            with suppress(CgdevError):  # Another job's GPU has failed.
                indexes.update({device.id: index for device in gres.at(slot) if device.id in ids})
    except CgdevError as error:
        warn(f"GPU binding is followed only as far as the cgroups enforce it: {error}")
    return indexes
