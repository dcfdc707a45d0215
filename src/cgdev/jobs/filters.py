"""A lease's filter on each of its cgroups, and the count of what those filters refused."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

from cgdev import cgroups
from cgdev.cgroups import bpf, counts, program, tree, v1, v2
from cgdev.errors import NodeFaultError, cause, warn
from cgdev.model.whitelist import Rule, Whitelist
from cgdev.state.leases import JobCgroup, Lease


def install(lease: Lease, cgroup: JobCgroup, known: Iterable[tuple[int, int]] = ()) -> None:
    """Put the lease's rules into force, or in audit mode have them counted where v2 can.

    `known` holds the numbers of the accelerators' nodes, which v1 may have to refuse one by one.
    """
    if cgroup.version == 2 and lease.rules is not None:
        _attach(lease, cgroup)
    elif cgroup.version == 2:
        try:
            _attach(lease, cgroup)
        except NodeFaultError as error:
            warn(f"what job {lease.job} would be refused is not counted: {error}")
    elif lease.rules is not None and cgroup.made and not _is_open_and_in_use(cgroup.path):
        cgroups.apply(cgroup.path, 1, whitelist_of(lease))
    elif lease.rules is not None:
        cgroups.narrow(cgroup.path, 1, whitelist_of(lease), known)


def _is_open_and_in_use(path: str) -> bool:
    """Someone has reset the list. To close it again would refuse /dev/null for a moment."""
    return v1.read(path) is None and bool(tree.members(path) or tree.children(path))


def whitelist_of(lease: Lease) -> Whitelist:
    try:
        return Whitelist(map(Rule.parse, lease.rules or lease.audited or ()))
    except (ValueError, TypeError) as error:
        raise NodeFaultError(f"the lease of job {lease.job} is damaged: {error}") from None


def program_of(lease: Lease, counts: int) -> bytes:
    return program.assemble(whitelist_of(lease), counts, enforce=lease.rules is not None)


def _attach(lease: Lease, cgroup: JobCgroup) -> None:
    try:
        # All of a job's programs count in one map, which an update carries over.
        found = _counts(lease)
        descriptor = counts.create() if found is None else found
    except OSError as error:
        raise NodeFaultError(f"cannot count refusals in {cgroup.path}: {cause(error)}") from None
    try:
        v2.apply(cgroup.path, program_of(lease, descriptor))
        if lease.pin and not cgroup.made:
            # It is pinned already, or else the counts end with the job's last cgroup.
            with suppress(OSError):
                bpf.pin(descriptor, lease.pin)
    finally:
        os.close(descriptor)


def _counts(lease: Lease) -> int | None:
    return counts.find(lease.pin, (c.path for c in lease.cgroups if c.version == 2 and c.exists()))


def refusals(lease: Lease) -> dict[str, int] | None:
    """The refused opens of each device, such as 'c 195:1'. None where they cannot be known."""
    if not any(cgroup.version == 2 for cgroup in lease.cgroups):
        return lease.refusals
    try:
        descriptor = _counts(lease)
        if descriptor is None:
            return lease.refusals
        try:
            return counts.read(descriptor)
        finally:
            os.close(descriptor)
    except (OSError, NodeFaultError):
        return lease.refusals  # Only root may read them, and no release depends on them.


def unpin(lease: Lease) -> None:
    if lease.pin and os.path.exists(lease.pin):
        os.unlink(lease.pin)
