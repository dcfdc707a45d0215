"""A task's variables, which follow from what that very task can open.

Slurm may narrow a job's devices for a step and again for a task. So the step writes down a
question, each task tries the devices' files, and the answer needs no file and no second scan.
"""

import json
import os
import sys

from cgdev.config import restore
from cgdev.errors import BadInputError, cause
from cgdev.hardware.providers import registry
from cgdev.model.devices import Device, load_device
from cgdev.plan import environment
from cgdev.schedulers.slurm.question import ALSO_KEPT, reply

# The verdicts and the two variables fit many times over.
LONGEST_REPORT = 1 << 16


def answer(asked: str) -> None:
    """The task reports a y or an n for each path, its SLURM_STEP_GPUS and its UCX_NET_DEVICES."""
    report = os.fsdecode(sys.stdin.buffer.read(LONGEST_REPORT))
    verdicts, bound, adapters, *_ = *report.split(" ", 2), "", ""
    try:
        facts = json.loads(asked)
        # Only a confined job's tasks are asked, whatever mode the question names.
        config = restore(facts["config"])._replace(mode="enforce")
        devices = [
            load_device(kept)._replace(**{name: kept[name] for name in ALSO_KEPT if name in kept})
            for kept in facts["devices"]
        ]
        indexes, rdma = facts["indexes"], facts["rdma"]
    except (ValueError, LookupError, TypeError) as error:
        raise BadInputError(f"bad task data from the SPANK plugin ({cause(error)})") from None
    owners = [device.id for device in devices for _ in device.nodes]
    if len(verdicts) != len(owners):
        raise BadInputError(f"the task tried {len(verdicts)} device files, not {len(owners)}")
    denied = {owner for owner, verdict in zip(owners, verdicts) if verdict != "y"}

    by_family = {provider.family: provider for provider in registry.for_config(config)}
    openable = environment.Visible(
        by_family, [device for device in devices if device.id not in denied]
    )
    held = _bound([device for device in openable.devices if device.exclusive], indexes, bound)
    variables = environment.for_job(openable, held, config, rdma).for_adapters(adapters)
    selection = environment.device_selection(openable, held, confined=False)
    reply(variables._replace(forced={**variables.forced, **selection}).as_lines())


def _bound(openable: list[Device], indexes: dict[str, int], step_gpus: str) -> list[Device]:
    """Leave out the GPUs that the task can open, but that Slurm did not bind it to."""
    named = set(step_gpus.split(",")) - {""}
    gpus = {str(indexes[device.id]) for device in openable if device.id in indexes}
    # Where a cgroup has done the binding, the variable can name another task's GPUs.
    if not named < gpus:
        return openable
    return [d for d in openable if d.id not in indexes or str(indexes[d.id]) in named]
