"""Compares a process's variables with the devices that it can really open."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from cgdev.hardware.inventory import Inventory
from cgdev.model.devices import Device
from cgdev.model.findings import Finding, fault, ok, warning
from cgdev.plan import environment


def judge(
    inventory: Inventory, held: list[Device], visible: set[str], actual: Mapping[str, str]
) -> Iterator[Finding]:
    """`held` are the job's devices, and `visible` the ids of all that the process can open."""
    openable = environment.Visible.of(inventory, visible)
    expected = environment.device_selection(openable, held, confined=False)
    judged = set()
    for family in dict.fromkeys(device.family for device in held):
        seen = openable.working(family)
        mine = [device for device in seen if device.id in {each.id for each in held}]
        if not mine:
            continue
        for name in inventory.providers[family].variables(mine, seen):
            if name in actual and name not in judged:
                judged.add(name)
                yield _check_variable(name, actual[name], expected[name], mine, len(seen))


def _check_variable(
    name: str, value: str, expected: str | None, mine: list[Device], seen: int
) -> Finding:
    entries = value.split(",")
    right = {*(expected or "").split(","), *(device.uuid for device in mine)} - {""}
    # A scheduler or a launcher may bind a task to some of its job's devices.
    if value == expected or (expected and set(entries) <= right):
        return ok("variable", f"{name}={value}")
    remedy = "unset it" if expected is None else f"set it to {expected}"
    by_index = all(entry.strip("-").isdecimal() for entry in entries)
    if not value or (by_index and (expected or not set(entries) <= {*map(str, range(seen))})):
        message = f"{name}={value} does not name the job's devices as this process numbers them"
        return fault("variable", message, remedy)
    return warning("variable", f"{name}={value} is not what cgdev sets", f"if in doubt, {remedy}")
