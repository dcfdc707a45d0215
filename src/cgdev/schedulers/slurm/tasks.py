"""A task's variables, which follow from what that very task can open.

Slurm may narrow a job's devices for a step and again for a task. So the step writes down a
question, each task tries the devices' nodes, and the answer needs no file and no second scan.
"""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from cgdev.config import restore
from cgdev.errors import BadInputError, cause
from cgdev.hardware import providers
from cgdev.model.devices import Device, load_device
from cgdev.plan import environment
from cgdev.state.lease import Lease
from cgdev.system import serial

# The verdicts and the two variables fit many times over.
LONGEST_REPORT = 1 << 16
# What a device's variables depend on, beyond what the state files keep of it.
ALSO_KEPT = ("exclusive", "partition", "card_uuid", "bridges", "hive", "integrated")


def dump_device(device: Device) -> dict[str, Any]:
    return {**serial.dump(device), **{name: getattr(device, name) for name in ALSO_KEPT}}


def question(lease: Lease, notes: dict[str, Any], is_narrowed: bool, rdma: bool) -> list[str]:
    """It goes into each task's command line, so it has only what the variables depend on."""
    # A repair may have given the lease's devices other numbers since.
    now = {device.id: {"nodes": serial.dump(device.nodes)} for device in lease.devices}
    devices = [{**d, **now.get(d["id"], {})} for d in notes["devices"] if rdma or d["exclusive"]]
    needless = ("allow",) if rdma else ("allow", "rdma_env")
    settings = notes.get("config") or lease.settings or {}
    facts = {
        "devices": devices,
        "indexes": notes["indexes"] if is_narrowed else {},
        "config": {name: value for name, value in settings.items() if name not in needless},
        "rdma": rdma,
    }
    prefix = (lease.sysroot or "").rstrip("/")
    paths = [f"?{prefix}{node['path']}" for device in devices for node in device["nodes"]]
    return [f"!{json.dumps(facts)}", *paths]


def answer(asked: str) -> None:
    """The task reports a y or an n for each path, its SLURM_STEP_GPUS and its UCX_NET_DEVICES."""
    report = os.fsdecode(sys.stdin.buffer.read(LONGEST_REPORT))
    verdicts, bound, adapters, *_ = *report.split(" ", 2), "", ""
    try:
        facts = json.loads(asked)
        # Only a confined job's tasks are asked, whatever mode the question names.
        config = restore(facts["config"])._replace(mode="enforce")
        devices = [
            load_device(kept).replace(**{name: kept[name] for name in ALSO_KEPT})
            for kept in facts["devices"]
        ]
        indexes, rdma = facts["indexes"], facts["rdma"]
    except (ValueError, LookupError, TypeError) as error:
        raise BadInputError(f"bad task data from the SPANK plugin ({cause(error)})") from None
    owners = [device.id for device in devices for _ in device.nodes]
    if len(verdicts) != len(owners):
        raise BadInputError(f"the task tried {len(verdicts)} device files, not {len(owners)}")
    denied = {owner for owner, verdict in zip(owners, verdicts) if verdict != "y"}

    by_family = {provider.family: provider for provider in providers.for_config(config)}
    sight = environment.Sight(by_family, [device for device in devices if device.id not in denied])
    held = _bound([device for device in sight.devices if device.exclusive], indexes, bound)
    variables = environment.for_job(sight, held, config, rdma).beside(adapters)
    selection = environment.device_selection(sight, held, confined=False)
    reply(variables._replace(forced={**variables.forced, **selection}).as_lines())


def _bound(openable: list[Device], indexes: dict[str, int], step_gpus: str) -> list[Device]:
    """Leave out the GPUs that the task can open, but that Slurm did not bind it to."""
    named = set(step_gpus.split(",")) - {""}
    gpus = {str(indexes[device.id]) for device in openable if device.id in indexes}
    # Where a cgroup has done the binding, the variable can name another task's GPUs.
    if not named < gpus:
        return openable
    return [d for d in openable if d.id not in indexes or str(indexes[d.id]) in named]


def reply(lines: list[str]) -> None:
    """In the form that slurm_hooks/cgdev.c describes. Nothing may be printed after it."""
    sys.stdout.buffer.write(os.fsencode("\0".join(["", *lines, ""])))
