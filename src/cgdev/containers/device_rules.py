"""The devices that a spec already grants. Where runc and crun differ, the wider reading counts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from cgdev.model.whitelist import LAST_DRIVER_MAJOR, LAST_MAJOR

LAST = {"major": LAST_MAJOR, "minor": (1 << 20) - 1}
EVERY_TYPE = (None, "", "a")


def denies_all(rule: dict[str, Any]) -> bool:
    """To runc any denial of type "a" denies all, but crun on v2 obeys its access and numbers."""
    is_total = rule.get("type") in EVERY_TYPE and set(str(rule.get("access"))) >= set("rwm")
    return is_total and not rule.get("allow") and _numbers(rule) == (None, None)


def after_last(
    rules: list[dict[str, Any]], cancels: Callable[[dict[str, Any]], bool]
) -> list[dict[str, Any]]:
    starts = [place + 1 for place, rule in enumerate(rules) if cancels(rule)]
    return rules[max(starts, default=0) :]


def reached(
    rules: list[dict[str, Any]], devices: list[dict[str, Any]]
) -> Iterator[tuple[int, int | None]]:
    """The major and minor of each character device, with None for every minor."""
    for rule in (rule for rule in after_last(rules, denies_all) if rule.get("allow")):
        kind, (major, minor) = rule.get("type"), _numbers(rule)
        # crun goes by the first letter, and takes an unknown one for "c".
        if kind not in (*EVERY_TYPE, "b", "c"):
            raise ValueError(f"a device rule has the type {kind!r}, and not a, b or c")
        opens = kind != "b" and set(str(rule.get("access") or "rwm")) & set("rw")
        # To cgroup v1, the type "a" is everything, whatever else the rule says.
        if kind in EVERY_TYPE or (opens and (major, minor) == (None, None)):
            raise ValueError("it allows all devices; take that rule out of linux.resources.devices")
        if opens:
            majors = range(LAST_DRIVER_MAJOR + 1) if major is None else [major]
            yield from ((each, minor) for each in majors)
    for device in (device for device in devices if device.get("type") not in ("b", "p")):
        major, minor = _numbers(device)
        yield major or 0, minor or 0


def _numbers(entry: dict[str, Any]) -> tuple[int | None, int | None]:
    return _number(entry, "major"), _number(entry, "minor")


def _number(entry: dict[str, Any], key: str) -> int | None:
    """None means every number. To a runtime, -1 means the same."""
    value = entry.get(key)
    if value is None or value in (-1, 0xFFFFFFFF):
        return None
    # On v2 any other negative number is a wildcard too, and crun cuts a long one to 32 bits.
    if type(value) is not int or not 0 <= value <= LAST[key]:
        raise ValueError(
            f"a device's {key} is {value!r}, which is not a number from 0 to {LAST[key]}"
        )
    return value
