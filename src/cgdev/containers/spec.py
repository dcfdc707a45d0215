"""Edits an OCI runtime spec in memory. A spec that cannot be used raises ValueError."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cgdev.containers import device_rules
from cgdev.containers.needs import MOUNT_OPTIONS
from cgdev.model.devices import DeviceNode
from cgdev.model.variables import Environment

ANNOTATION = "cgdev.lease"
LIBRARY_PATH = "LD_LIBRARY_PATH"
MEMLOCK = "RLIMIT_MEMLOCK"
DENY_ALL = {"allow": False, "access": "rwm"}
NAMES: dict[type, str] = {dict: "an object", list: "a list"}
RULE_KEYS = ("allow", "access", "type", "major", "minor")
ENTRY_KEYS = (*RULE_KEYS, "path", "source", "destination", "options")


class Edits(NamedTuple):
    # By their paths in the container: the device files, and the sources of the mounts.
    nodes: dict[str, DeviceNode]
    mounts: dict[str, str]
    libraries: list[str]
    env: Environment
    # The locked-memory limit in bytes, for a job that uses RDMA.
    memlock: int | None
    # What the annotation says of the lease.
    lease: dict[str, Any]
    # Names the accelerator outside the lease that a major and a minor (None for any) would open.
    foreign: Callable[[int, int | None], str | None]
    # The same, for the source of a mount.
    foreign_at: Callable[[str], str | None]


def apply(spec: dict[str, Any], edits: Edits) -> None:
    """An earlier edit is undone first, so a bundle can serve one job after another."""
    lists = {
        "devices": _at(spec, list, "linux", "devices"),
        "rules": _at(spec, list, "linux", "resources", "devices"),
        "mounts": _at(spec, list, "mounts"),
    }
    if edits.memlock is not None or _at(spec, dict, "process").get("rlimits"):
        lists["rlimits"] = _at(spec, list, "process", "rlimits")
    for name, entries in lists.items():
        if not all(isinstance(entry, dict) for entry in entries):
            raise ValueError(f"its {name} are not all objects")
        for entry in entries:
            _require_spelling(entry, *ENTRY_KEYS)
    env, annotations = _at(spec, list, "process", "env"), _at(spec, dict, "annotations")
    if not all(isinstance(entry, str) for entry in env):
        raise ValueError("its process.env is not all text")
    if annotations.get(ANNOTATION) is not None:
        _undo(lists, env, annotations[ANNOTATION])

    devices, rules, mounts, *_ = lists.values()
    found = [edits.foreign(*numbers) for numbers in device_rules.reached(rules, devices)]
    found += [edits.foreign_at(str(mount.get("source"))) for mount in mounts]
    for name in filter(None, found):
        raise ValueError(f"it already grants {name}, which job {edits.lease['job']} does not have")

    # Without this, some runtimes allow every device.
    if not any(map(device_rules.denies_all, rules)):
        rules.insert(0, dict(DENY_ALL))
    added = {
        "devices": _devices(devices, edits),
        "rules": _rules(rules, edits),
        "mounts": _mounts(mounts, edits),
    }
    # If the bundle sets the limit itself, keep its value.
    if edits.memlock is not None and all(e.get("type") != MEMLOCK for e in lists["rlimits"]):
        added["rlimits"] = [{"type": MEMLOCK, "hard": edits.memlock, "soft": edits.memlock}]
    for name, entries in added.items():
        lists[name] += entries
    own = _variables(env)
    changes = _changes(own, edits)
    _set_variables(env, changes)
    changed = {name: [own.get(name), new] for name, new in changes.items() if new != own.get(name)}
    record = {**edits.lease, "added": added, "changed": changed}
    annotations[ANNOTATION] = json.dumps(record, separators=(",", ":"))


def _at(spec: dict[str, Any], kind: type, *keys: str) -> Any:
    """The member at this path, which is made if it is absent or null."""
    here: Any = spec
    for depth, key in enumerate(keys, 1):
        wanted = kind if depth == len(keys) else dict
        _require_spelling(here, key)
        if here.get(key) is None:
            here[key] = wanted()
        here = here[key]
        if not isinstance(here, wanted):
            raise ValueError(f"its {'.'.join(keys[:depth])} is not {NAMES[wanted]}")
    return here


def _require_spelling(table: dict[str, Any], *keys: str) -> None:
    """Go matches keys in any case, so to runc "Allow": true allows."""
    for key in table:
        if key not in keys and key.casefold() in keys:
            raise ValueError(f"runtimes differ over its key {key!r}; write {key.casefold()!r}")


def _undo(lists: dict[str, list[Any]], env: list[str], annotation: Any) -> None:
    """Undo the edit that the annotation records. The owner's later changes stay."""
    try:
        record, own = json.loads(annotation), _variables(env)
        for name, entries in lists.items():
            for ours in record["added"].get(name, ()):
                if ours in entries:
                    del entries[-1 - entries[::-1].index(ours)]
        changed = record["changed"].items()
        _set_variables(env, {name: old for name, (old, new) in changed if own.get(name) == new})
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError(f"its annotation {ANNOTATION} is not one that cgdev wrote") from None


def _by_path(entries: list[dict[str, Any]], key: str) -> dict[str, dict[str, Any]]:
    """A relative path counts from the container's root."""
    return {os.path.normpath("/" + str(entry.get(key)).lstrip("/")): entry for entry in entries}


def _devices(present: list[dict[str, Any]], edits: Edits) -> list[dict[str, Any]]:
    taken = _by_path(present, "path")
    new = []
    for path, node in edits.nodes.items():
        entry = {"path": path, "type": "c", "major": node.major, "minor": node.minor}
        if path not in taken:
            # The lease decides who may open it. The host's groups mean nothing in a container.
            new.append({**entry, "fileMode": 0o666, "uid": 0, "gid": 0})
        elif any(taken[path].get(key, 0) != entry[key] for key in ("type", "major", "minor")):
            raise ValueError(f"it has another device at {path}")
    return new


def _rules(present: list[dict[str, Any]], edits: Edits) -> list[dict[str, Any]]:
    in_force = device_rules.after_last(present, lambda rule: not rule.get("allow"))
    rules = [
        {"allow": True, "type": "c", "major": major, "minor": minor, "access": "rwm"}
        for major, minor in dict.fromkeys((node.major, node.minor) for node in edits.nodes.values())
    ]
    return [rule for rule in rules if rule not in in_force]


def _mounts(present: list[dict[str, Any]], edits: Edits) -> list[dict[str, Any]]:
    taken = _by_path(present, "destination")
    new = []
    for path, source in edits.mounts.items():
        entry = {"destination": path, "type": "bind", "source": source}
        if path not in taken:
            new.append({**entry, "options": list(MOUNT_OPTIONS)})
        elif taken[path].get("source") != source or not _is_read_only(taken[path].get("options")):
            raise ValueError(f"it has a mount at {path} that is not the driver's, read-only")
    return new


def _is_read_only(options: Any) -> bool:
    return isinstance(options, list) and [o for o in options if o in ("ro", "rw")][-1:] == ["ro"]


def _variables(env: list[str]) -> dict[str, str]:
    return {name: value for name, _, value in (entry.partition("=") for entry in env)}


def _changes(own: dict[str, str], edits: Edits) -> dict[str, str | None]:
    changes = edits.env.changes(own)
    if edits.libraries:
        theirs = changes.get(LIBRARY_PATH, own.get(LIBRARY_PATH))
        rest = [d for d in theirs.split(":") if d not in edits.libraries] if theirs else []
        changes[LIBRARY_PATH] = ":".join([*edits.libraries, *rest])
    return changes


def _set_variables(env: list[str], changes: Mapping[str, str | None]) -> None:
    """A variable keeps its place, and None unsets it."""
    own, kept = _variables(env), []
    for entry in env:
        name = entry.partition("=")[0]
        if name not in changes:
            kept.append(entry)
        elif changes[name] is not None:
            kept.append(f"{name}={changes[name]}")
    env[:] = kept + [f"{k}={v}" for k, v in changes.items() if v is not None and k not in own]
