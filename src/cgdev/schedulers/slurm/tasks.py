"""A task's variables, which follow from what that very task can open.

Slurm may narrow a job's devices for a step and again for a task. So each task tries the devices'
files, and makes a report: a y or an n for each, its SLURM_STEP_GPUS and its UCX_NET_DEVICES. The
step's call gives the plugin the answers to the usual reports. For any other, the task asks.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from cgdev.config import restore
from cgdev.errors import BadInputError, cause
from cgdev.hardware.providers import registry
from cgdev.model.devices import Device, load_device
from cgdev.model.variables import Environment
from cgdev.plan import environment
from cgdev.schedulers.slurm.question import ALSO_KEPT, reply

# The verdicts and the two variables fit many times over.
LONGEST_REPORT = 1 << 16
# Beyond this many GPUs, the table has each one alone and no groups of them.
MOST_GROUPED = 16

# The devices that a task can open, and those of them that are its own.
Case = tuple[tuple[Device, ...], tuple[Device, ...]]


class Answers:
    def __init__(self, facts: dict[str, Any]) -> None:
        self._config = restore(facts["config"])
        self._devices = [
            load_device(kept)._replace(**{name: kept[name] for name in ALSO_KEPT})
            for kept in facts["devices"]
        ]
        self._indexes = {identity: str(index) for identity, index in facts["indexes"].items()}
        self._rdma, self._spared = facts["rdma"], facts["spared"]
        self._has_slices = facts["slices"]
        self._providers = {p.family: p for p in registry.for_config(self._config)}

    def to_report(self, report: str) -> list[str]:
        verdicts, bound, adapters, *_ = *report.split(" ", 2), "", ""
        owners = [device.id for device in self._devices for _ in device.nodes]
        if len(verdicts) != len(owners):
            raise BadInputError(f"the task tried {len(verdicts)} device files, not {len(owners)}")
        denied = {owner for owner, verdict in zip(owners, verdicts) if verdict != "y"}
        openable = tuple(device for device in self._devices if device.id not in denied)
        return self._lines((openable, self._held(openable, bound)), adapters)

    def table(self, step_gpus: str, adapters: str) -> Iterator[str]:
        """For a step with these two variables: one or more reports, then their answer."""
        of_job = sorted(set(self._indexes.values()), key=int)
        of_step = [index for index in of_job if index in step_gpus.split(",")] or of_job
        count = len(of_step)
        sizes = [n for n in range(1, count + 1) if count % n == 0 and count <= MOST_GROUPED] or [1]
        groups = [of_step[first : first + n] for n in sizes for first in range(0, count, n)]
        bindings = dict.fromkeys(["", step_gpus, *map(",".join, groups)])
        reports: dict[Case, list[str]] = {}
        for group in dict.fromkeys(map(tuple, (of_job, of_step, [], *groups))):
            openable = tuple(d for d in self._devices if self._indexes.get(d.id) in (None, *group))
            # Partitions share some files, which are open if any of them is.
            files = {node for device in openable for node in device.nodes}
            verdicts = "".join("ny"[node in files] for d in self._devices for node in d.nodes)
            for bound in bindings:
                case = openable, self._held(openable, bound)
                reports.setdefault(case, []).append(f"@{verdicts} {bound} {adapters}")
        for case, keys in reports.items():
            yield from keys
            # A run of reports ends only with an answer, so an empty one has a record that is none.
            yield from (f"&{line}" for line in self._lines(case, adapters) or ["."])

    def _held(self, openable: tuple[Device, ...], step_gpus: str) -> tuple[Device, ...]:
        """Leave out the GPUs that the task can open, but that Slurm did not bind it to."""
        leased = tuple(device for device in openable if device.exclusive)
        named = set(step_gpus.split(",")) - {""}
        gpus = {self._indexes[device.id] for device in leased if device.id in self._indexes}
        # Where a cgroup has done the binding, the variable can name another task's GPUs. And
        # for a slice of a GPU, Slurm may not set it.
        if not named < gpus or (self._has_slices and not named):
            return leased
        return tuple(d for d in leased if self._indexes.get(d.id) in (None, *named))

    def _lines(self, case: Case, adapters: str) -> list[str]:
        visible, held = environment.Visible(self._providers, list(case[0])), case[1]
        variables = Environment(environment.device_selection(visible, held, confined=False), {})
        if self._rdma or any(device.kind == "rdma" for device in held):
            whole = environment.for_job(visible, held, self._config, self._rdma)
            variables = whole._replace(forced={**whole.forced, **variables.forced})
        return variables.for_adapters(adapters).without(self._spared).as_lines()


def answer(asked: str) -> None:
    report = os.fsdecode(sys.stdin.buffer.read(LONGEST_REPORT))
    try:
        answers = Answers(json.loads(asked))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BadInputError(f"bad task data from the SPANK plugin ({cause(error)})") from None
    reply(answers.to_report(report))
