"""Edits an OCI runtime spec in memory. What is wrong with the spec is a ValueError."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import Any

from cgdev.containers.needs import MOUNT_OPTIONS
from cgdev.devices import DeviceNode
from cgdev.environment import Environment
from cgdev.records import Record
from cgdev.whitelist import LAST_DRIVER_MAJOR

ANNOTATION = "cgdev.lease"
LIBRARY_PATH = "LD_LIBRARY_PATH"
DENY_ALL = {"allow": False, "access": "rwm"}
NAMES: dict[type, str] = {dict: "an object", list: "a list"}


class Edits(Record):
    # By their paths in the container: the nodes, and the sources of the mounts.
    nodes: dict[str, DeviceNode]
    mounts: dict[str, str]
    libraries: list[str]
    env: Environment
    # What the annotation says of the lease.
    lease: dict[str, Any]
    # For a major and a minor, or None for every minor: the foreign accelerator they reach.
    foreign: Callable[[int, int | None], str | None]
    # The foreign accelerator that is at a path of the host.
    foreign_at: Callable[[str], str | None]


def apply(spec: dict[str, Any], edits: Edits) -> None:
    """An earlier edit is taken out first, so a bundle can serve one job after another."""
    lists = {
        "devices": _at(spec, list, "linux", "devices"),
        "rules": _at(spec, list, "linux", "resources", "devices"),
        "mounts": _at(spec, list, "mounts"),
    }
    for name, entries in lists.items():
        if not all(isinstance(entry, dict) for entry in entries):
            raise ValueError(f"its {name} are not all objects")
    annotations = _at(spec, dict, "annotations")
    _take_out(lists, annotations.get(ANNOTATION))
    _insist_on_nothing_foreign(lists, edits)

    devices, rules, mounts = lists.values()
    # Without this, some runtimes allow every device.
    if not any(map(_denies_all, rules)):
        rules.insert(0, dict(DENY_ALL))
    wanted = {
        "devices": _devices(devices, edits),
        "rules": [r for r in _rules(edits) if r not in _in_force(rules)],
        "mounts": _mounts(mounts, edits),
    }
    for name, entries in wanted.items():
        lists[name] += entries
    _set_variables(_at(spec, list, "process", "env"), edits)
    added = {name: [_key(name, entry) for entry in entries] for name, entries in wanted.items()}
    annotations[ANNOTATION] = json.dumps({**edits.lease, "added": added}, separators=(",", ":"))


def _at(spec: dict[str, Any], kind: type, *keys: str) -> Any:
    """The member at this path, which is made if it is absent or null."""
    here: Any = spec
    for depth, key in enumerate(keys, 1):
        wanted = kind if depth == len(keys) else dict
        if here.get(key) is None:
            here[key] = wanted()
        here = here[key]
        if not isinstance(here, wanted):
            raise ValueError(f"its {'.'.join(keys[:depth])} is not {NAMES[wanted]}")
    return here


def _key(name: str, entry: dict[str, Any]) -> str:
    if name == "rules":
        return f"{entry.get('major')}:{entry.get('minor')}" if entry.get("allow") else ""
    return str(entry.get("path" if name == "devices" else "destination"))


def _take_out(lists: dict[str, list[Any]], annotation: Any) -> None:
    if annotation is None:
        return
    try:
        added = json.loads(annotation)["added"]
        for name, entries in lists.items():
            for key in added[name]:
                places = [i for i, entry in enumerate(entries) if key and _key(name, entry) == key]
                if places:
                    del entries[places[-1]]
    except (ValueError, LookupError, TypeError):
        raise ValueError(f"its annotation {ANNOTATION} is not one that cgdev wrote") from None


def _number(entry: dict[str, Any], key: str) -> int | None:
    """None is for every number, which runtimes also take -1 for."""
    value = entry.get(key)
    if value is not None and type(value) is not int:
        raise ValueError(f"a device's {key} is {value!r}, which is not a number")
    return None if value in (None, -1, 0xFFFFFFFF) else value


def _denies_all(rule: dict[str, Any]) -> bool:
    is_total = rule.get("type") in (None, "", "a") and set(str(rule.get("access"))) >= set("rwm")
    return is_total and not rule.get("allow") and _number(rule, "major") is None


def _in_force(rules: list[dict[str, Any]]) -> list[dict[str, Any]]:
    starts = [place + 1 for place, rule in enumerate(rules) if _denies_all(rule)]
    return rules[max(starts, default=0) :]


def _insist_on_nothing_foreign(lists: dict[str, list[Any]], edits: Edits) -> None:
    found = []
    for rule in (rule for rule in _in_force(lists["rules"]) if rule.get("allow")):
        major, minor = _number(rule, "major"), _number(rule, "minor")
        opens = set(str(rule.get("access") or "rwm")) & set("rw")
        # To cgroup v1, the type "a" is everything, whatever else the rule says.
        if rule.get("type") in (None, "", "a") or (
            opens and (rule["type"], major, minor) == ("c", None, None)
        ):
            raise ValueError("it allows all devices; take that rule out of linux.resources.devices")
        if opens and rule["type"] != "b":
            majors = range(LAST_DRIVER_MAJOR + 1) if major is None else [major]
            found += [edits.foreign(each, minor) for each in majors]
    for device in (device for device in lists["devices"] if device.get("type") in ("c", "u")):
        found.append(edits.foreign(_number(device, "major") or 0, _number(device, "minor") or 0))
    found += [edits.foreign_at(str(mount.get("source"))) for mount in lists["mounts"]]
    for name in filter(None, found):
        raise ValueError(f"it already grants {name}, which job {edits.lease['job']} does not have")


def _devices(present: list[dict[str, Any]], edits: Edits) -> list[dict[str, Any]]:
    taken = {os.path.normpath(_key("devices", device)): device for device in present}
    new = []
    for path, node in edits.nodes.items():
        entry = {"path": path, "type": "c", "major": node.major, "minor": node.minor}
        if path not in taken:
            # The lease decides who may open it. The host's groups mean nothing in a container.
            new.append({**entry, "fileMode": 0o666, "uid": 0, "gid": 0})
        elif any(taken[path].get(key, 0) != entry[key] for key in ("type", "major", "minor")):
            raise ValueError(f"it has another device at {path}")
    return new


def _rules(edits: Edits) -> list[dict[str, Any]]:
    numbers = dict.fromkeys((node.major, node.minor) for node in edits.nodes.values())
    rule = {"allow": True, "type": "c"}
    return [{**rule, "major": major, "minor": minor, "access": "rwm"} for major, minor in numbers]


def _mounts(present: list[dict[str, Any]], edits: Edits) -> list[dict[str, Any]]:
    taken = {os.path.normpath(_key("mounts", mount)): mount for mount in present}
    new = []
    for path, source in edits.mounts.items():
        entry = {"destination": path, "type": "bind", "source": source}
        if path not in taken:
            new.append({**entry, "options": list(MOUNT_OPTIONS)})
            continue
        options = [option for option in taken[path].get("options") or () if option in ("ro", "rw")]
        if taken[path].get("source") != source or options[-1:] != ["ro"]:
            raise ValueError(f"it has a mount at {path} that is not the driver's, read-only")
    return new


def _set_variables(entries: list[Any], edits: Edits) -> None:
    if not all(isinstance(entry, str) for entry in entries):
        raise ValueError("its process.env is not all text")
    own = {name: value for name, _, value in (entry.partition("=") for entry in entries)}
    changes = edits.env.changes(own)
    if edits.libraries:
        theirs = changes.get(LIBRARY_PATH, own.get(LIBRARY_PATH)) or None
        rest = [d for d in theirs.split(":") if d not in edits.libraries] if theirs else []
        changes[LIBRARY_PATH] = ":".join([*edits.libraries, *rest])
    kept = []
    for entry in entries:
        name = entry.partition("=")[0]
        if name not in changes:
            kept.append(entry)
        elif changes[name] is not None:
            kept.append(f"{name}={changes[name]}")
    entries[:] = kept + [f"{k}={v}" for k, v in changes.items() if v is not None and k not in own]
