"""Enforces a whitelist through cgroup v1's devices.allow and devices.deny.

The kernel accepts many writes that do nothing, so the list is read back afterwards. Only the
difference is written: resetting the list would deny a running job /dev/null for a moment.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable
from typing import Optional

from cgdev.cgroups import tree
from cgdev.errors import NodeFaultError, cause, failing_as, warn
from cgdev.model import whitelist as model
from cgdev.model.whitelist import ALL, LAST_DRIVER_MAJOR, LAST_MAJOR, MKNOD, Whitelist
from cgdev.system.files import closing, read_text

# Type, major and minor, with None for "*".
Key = tuple[str, Optional[int], Optional[int]]
Entries = dict[Key, int]

# The kernel walks the list on every open: memory devices, ttys, ptys and misc go first.
COMMON_MAJORS = (1, 5, 136, 10)
# v1 cannot allow "every minor but one". Where that is needed, these minors are listed one by one.
USUAL_MINORS = range(256)
UNUSED_MINOR = (1 << 20) - 1
READ_WRITE = ALL & ~MKNOD
WORDS = [model.access_letters(access) for access in range(ALL + 1)]


def apply(path: str, whitelist: Whitelist) -> None:
    wanted = _entries_of(whitelist)
    current = read(path)
    if current == wanted:
        return
    if current is None:
        _write(path, "deny", ["a"])
        current = {}
    inherited = read(os.path.dirname(path))
    target = wanted if inherited is None else _intersect(wanted, inherited)
    # A parent that allows by default does not show its denials. They appear as EPERM.
    denied = _allow(path, _lacking(target, current), tolerant=inherited is None)
    if denied:
        target = {key: access for key, access in target.items() if key not in denied}
        for key, access in denied.items():
            target.update(_around_denials(path, key, access | current.get(key, 0)))
        current = read(path) or {}
    _deny(path, _lacking(current, target))
    _verify(path, target)
    nodes = {
        key: bits & ~_granted(target, key) for key, bits in wanted.items() if key[2] is not None
    }
    lost = [_line(key, bits) for key, bits in nodes.items() if bits & READ_WRITE]
    if lost:
        warn(f"the job's parent cgroup denies {', '.join(lost[:8])}, which stays denied")


def narrow(path: str, whitelist: Whitelist, known: Iterable[tuple[int, int]]) -> None:
    """Narrow the list of another owner's cgroup to the whitelist, without resetting the list."""
    wanted, own = _entries_of(whitelist), read(path)
    # Before a wildcard is removed, list the part of it that stays. Do so in each cgroup below too,
    # because the kernel propagates denials downwards, but not allow rules.
    for cgroup in tree.walk(path):
        if (entries := own if cgroup == path else read(cgroup)) is not None:
            _allow(cgroup, _lacking(_intersect(wanted, entries), entries))
    if own is None:
        _deny(path, _complement(whitelist, known))
    else:
        target = _intersect(wanted, own)
        _deny(path, _lacking(own, target))
        _verify(path, target)


def read(path: str) -> Entries | None:
    """A cgroup's list, or None if it allows by default."""
    with failing_as(f"cannot read {path}/devices.list"):
        lines = read_text(f"{path}/devices.list").splitlines()
    entries: Entries = {}
    for line in lines:
        kind, numbers, letters = line.split(" ")
        if kind == "a":
            return None
        major, minor = numbers.split(":")
        key = kind, None if major == "*" else int(major), None if minor == "*" else int(minor)
        entries[key] = ALL if letters == "rwm" else model.access_bits(letters)
    return entries


def differences(path: str, entries: Entries, whitelist: Whitelist) -> tuple[list[str], list[str]]:
    """What a cgroup's list allows beyond the whitelist, and which single files it has lost."""
    wanted = _entries_of(whitelist)
    excess = {key: bits & ~_granted(wanted, key) for key, bits in entries.items()}
    nodes = {key: bits for key, bits in wanted.items() if key[2] is not None}
    lost = {key: bits for key, bits in nodes.items() if bits & READ_WRITE & ~_granted(entries, key)}
    inherited = read(os.path.dirname(path)) if lost else None
    return (
        [_line(key, bits) for key, bits in excess.items() if bits],
        [_line(k, bits) for k, bits in lost.items() if inherited is None or allows(inherited, k)],
    )


def allows(entries: Entries, key: Key) -> bool:
    return _granted(entries, key) & READ_WRITE == READ_WRITE


def _entries_of(whitelist: Whitelist) -> Entries:
    nodes: Entries = {}
    majors: Entries = {}
    for rule in whitelist.rules:
        if rule.minor is not None:
            nodes[rule.type, rule.first, rule.minor] = rule.access
        elif (rule.first, rule.last) == (0, LAST_MAJOR):
            nodes[rule.type, None, None] = rule.access
        else:
            for major in range(rule.first, rule.last + 1):
                majors[rule.type, major, None] = rule.access
    keys = [("c", major, None) for major in COMMON_MAJORS]
    return {**{key: majors[key] for key in keys if key in majors}, **nodes, **majors}


def _granted(entries: Entries, key: Key) -> int:
    kind, major, minor = key
    access = 0
    for wider in (key, (kind, major, None), (kind, None, minor), (kind, None, None)):
        access |= entries.get(wider, 0)
    return access


def _intersect(ours: Entries, theirs: Entries) -> Entries:
    keys = [*ours, *theirs]
    # "c *:5" on one side and "c 1:*" on the other meet in an entry that neither has.
    for kind, major, minor in theirs:
        if major is None and minor is not None:
            keys += [(k, m, minor) for k, m, every in ours if k == kind and every is None]
    both = {key: _granted(ours, key) & _granted(theirs, key) for key in keys}
    return {key: access for key, access in both.items() if access}


def _lacking(entries: Entries, others: Entries) -> Entries:
    rest = {key: access & ~others.get(key, 0) for key, access in entries.items()}
    return {key: access for key, access in rest.items() if access}


def _complement(whitelist: Whitelist, known: Iterable[tuple[int, int]]) -> Entries:
    """The denials that bring a cgroup which allows by default down to the whitelist."""
    denials: Entries = {}
    for kind in "cb":
        rules = [rule for rule in whitelist.rules if rule.type == kind]
        if not rules:
            denials[kind, None, None] = ALL
            continue
        spelt = {rule.first for rule in rules if rule.minor is not None}
        nodes = {(major, minor) for major in spelt for minor in USUAL_MINORS}
        nodes |= {node for node in known if kind == "c" and node[0] in spelt}
        keys: list[tuple[int, int | None]] = [*sorted(nodes)]
        keys += [(major, None) for major in range(1, LAST_DRIVER_MAJOR + 1) if major not in spelt]
        denials.update({(kind, *key): ALL & ~whitelist.access(kind, *key) for key in keys})
    return {key: access for key, access in denials.items() if access}


def _around_denials(path: str, key: Key, access: int) -> Entries:
    """Allow as much of a rejected entry as the parent's hidden denials permit."""

    def attempt(keys: list[Key], bits: int) -> Entries:
        denied = _allow(path, dict.fromkeys(keys, bits), tolerant=True)
        got = {key: bits for key in keys if key not in denied}
        for bit in model.LETTERS.values():
            if bits & bit and denied:
                again = _allow(path, dict.fromkeys(denied, bit), tolerant=True)
                got.update({key: got.get(key, 0) | bit for key in denied if key not in again})
        return got

    kind, major, minor = key
    got = attempt([key], access)
    if minor is not None or got.get(key) == access:
        return got
    if major is None:
        for each in range(1, LAST_DRIVER_MAJOR + 1):
            got.update(_around_denials(path, (kind, each, None), access))
        return got
    # Try an unused minor, to tell whether the parent denies the whole major or only some minors.
    probe = kind, major, UNUSED_MINOR
    possible = attempt([probe], access).get(probe, 0)
    if possible & ~got.get(key, 0):
        got.update(attempt([(kind, major, each) for each in USUAL_MINORS], possible))
    return got


def _line(key: Key, access: int) -> str:
    kind, major, minor = key
    numbers = f"{'*' if major is None else major}:{'*' if minor is None else minor}"
    return f"{kind} {numbers} {WORDS[access]}"


def _allow(path: str, entries: Entries, tolerant: bool = False) -> Entries:
    """Add entries. If `tolerant`, return the entries that the parent forbids, and do not fail."""
    keys = {_line(key, access): key for key, access in entries.items()}
    return {keys[line]: entries[keys[line]] for line in _write(path, "allow", keys, tolerant)}


def _deny(path: str, entries: Entries) -> None:
    _write(path, "deny", [_line(key, access) for key, access in entries.items()])


def _write(path: str, verb: str, lines: Iterable[str], tolerant: bool = False) -> list[str]:
    denied: list[str] = []
    file = f"{path}/devices.{verb}"
    line = None
    try:
        with closing(os.open(file, os.O_WRONLY)) as descriptor:
            # The kernel reads one rule from each write, and silently drops the rest.
            for line in lines:
                try:
                    os.write(descriptor, line.encode())
                except OSError as error:
                    if not (tolerant and error.errno == errno.EPERM):
                        raise
                    denied.append(line)
    except OSError as error:
        step = f"write {line!r} to" if line else "open"
        raise NodeFaultError(f"cannot {step} {file}: {cause(error)}") from None
    return denied


def _verify(path: str, target: Entries) -> None:
    actual = read(path)
    if actual is None:
        raise NodeFaultError(f"{path}/devices.list still allows every device after it was written")
    if actual != target:
        key, access = next(iter({**_lacking(actual, target), **_lacking(target, actual)}.items()))
        raise NodeFaultError(
            f"{path}/devices.list differs from what was written, at {_line(key, access)!r}"
        )
