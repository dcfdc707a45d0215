"""A task's variables, which follow from what that very task can open.

Slurm may narrow a job's devices for a step and again for a task. So the step writes down a
question, each task tries the devices' nodes, and the answer needs no file and no second scan.
"""

from __future__ import annotations

import json
import os
import sys
from dataclasses import asdict

from cgdev.config import Config, restore
from cgdev.errors import BadInputError, cause
from cgdev.hardware import providers
from cgdev.model.devices import Device, DeviceNode
from cgdev.model.variables import ADAPTERS, Environment
from cgdev.plan import environment
from cgdev.system import serial

# The verdicts and the two variables fit many times over.
LONGEST_REPORT = 1 << 16


def question(
    devices: list[Device], indexes: dict[str, int], config: Config, rdma: bool, sysroot: str
) -> list[str]:
    """`indexes` holds Slurm's index for each of the devices that it counts as GPUs."""
    facts = {
        "devices": [*map(asdict, devices)],
        "indexes": indexes,
        "config": serial.dump(config),
        "rdma": rdma,
    }
    paths = [f"?{sysroot}{node.path}" for device in devices for node in device.nodes]
    return [f"!{json.dumps(facts)}", *paths]


def answer(asked: str) -> None:
    """The task reports a y or an n for each path, its SLURM_STEP_GPUS and its UCX_NET_DEVICES."""
    report = os.fsdecode(sys.stdin.buffer.read(LONGEST_REPORT))
    verdicts, bound, adapters, *_ = *report.split(" ", 2), "", ""
    try:
        facts = json.loads(os.fsencode(asked))
        config = restore(facts["config"])
        devices = [
            Device(**{**kept, "nodes": tuple(DeviceNode(**node) for node in kept["nodes"])})
            for kept in facts["devices"]
        ]
        indexes, rdma = facts["indexes"], facts["rdma"]
    except (ValueError, LookupError, TypeError) as error:
        raise BadInputError(f"the task's question is damaged ({cause(error)})") from None
    owners = [device.id for device in devices for _ in device.nodes]
    if len(verdicts) != len(owners):
        raise BadInputError(f"the task tried {len(verdicts)} device nodes, not {len(owners)}")
    refused = {owner for owner, verdict in zip(owners, verdicts) if verdict != "y"}

    by_family = {provider.family: provider for provider in providers.for_config(config)}
    sight = environment.Sight(by_family, [device for device in devices if device.id not in refused])
    held = _bound([device for device in sight.devices if device.exclusive], indexes, bound)
    variables = environment.for_job(sight, held, config, rdma)
    selection = environment.device_selection(sight, held, confined=False)
    wanted = variables.changes({ADAPTERS: adapters} if adapters else {})
    defaults = {name: value for name, value in variables.defaults.items() if name in wanted}
    reply(records(variables._replace(forced={**variables.forced, **selection}, defaults=defaults)))


def _bound(openable: list[Device], indexes: dict[str, int], step_gpus: str) -> list[Device]:
    """Leave out the GPUs that the task can open, but that Slurm did not bind it to."""
    named = set(step_gpus.split(",")) - {""}
    gpus = {str(indexes[device.id]) for device in openable if device.id in indexes}
    # Where a cgroup has done the binding, the variable can name another task's GPUs.
    if not named < gpus:
        return openable
    return [d for d in openable if d.id not in indexes or str(indexes[d.id]) in named]


def records(variables: Environment) -> list[str]:
    return [
        *(f"+{name}={value}" for name, value in variables.defaults.items()),
        *(f"-{name}" if v is None else f"={name}={v}" for name, v in variables.forced.items()),
    ]


def reply(lines: list[str]) -> None:
    """In the form that slurm_hooks/cgdev.c describes. Nothing may be printed after it."""
    sys.stdout.buffer.write(os.fsencode("\0".join(["", *lines, ""])))
