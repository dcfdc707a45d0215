"""Puts a whitelist into force on a cgroup. Only here is the choice between v1 and v2 made."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

from cgdev.cgroups import bpf, counts, program, tree, v1, v2
from cgdev.errors import NodeFaultError, cause, warn
from cgdev.model.whitelist import Whitelist
from cgdev.state.lease import JobCgroup, Lease
from cgdev.system.files import closing


def enforce(
    cgroup: JobCgroup,
    whitelist: Whitelist,
    accelerators: Iterable[tuple[int, int]] = (),
    lease: Lease | None = None,
) -> None:
    """Have the cgroup deny all that the whitelist does not allow. Other owners' rules stay.

    `accelerators` holds the numbers of their device files, which v1 may have to deny one by one.
    On v2 the denials are counted for the `lease`. If that is in audit mode, they are only counted.
    """
    if lease and not lease.enforced:
        try:
            if cgroup.version == 2:
                _attach(cgroup, whitelist, lease)
        except NodeFaultError as error:
            warn(f"what job {lease.job} would be denied is not counted: {error}")
    elif cgroup.version == 2:
        _attach(cgroup, whitelist, lease)
    elif cgroup.made and not _is_open_and_in_use(cgroup.path):
        v1.apply(cgroup.path, whitelist)
    else:
        v1.narrow(cgroup.path, whitelist, accelerators)


def _is_open_and_in_use(path: str) -> bool:
    """Someone has reset the list. To close it again would deny /dev/null for a moment."""
    return v1.read(path) is None and bool(tree.members(path) or tree.children(path))


def _attach(cgroup: JobCgroup, whitelist: Whitelist, lease: Lease | None) -> None:
    try:
        # All of a job's programs count in one map, which an update carries over.
        found = _counts(lease) if lease else None
        descriptor = counts.create() if found is None else found
    except OSError as error:
        raise NodeFaultError(f"cannot count denials in {cgroup.path}: {cause(error)}") from None
    with closing(descriptor):
        enforced = lease is None or lease.enforced
        v2.apply(cgroup.path, program.assemble(whitelist, descriptor, enforced))
        if lease and lease.pin and not cgroup.made:
            # It is pinned already, or else the counts end with the job's last cgroup.
            with suppress(OSError):
                bpf.pin(descriptor, lease.pin)


def _counts(lease: Lease) -> int | None:
    return counts.find(lease.pin, (c.path for c in lease.cgroups if c.version == 2 and c.exists()))


def denials(lease: Lease) -> dict[str, int] | None:
    """The denied opens of each device, such as 'c 195:1'. None where they cannot be known."""
    is_counted = any(cgroup.version == 2 for cgroup in lease.cgroups)
    # Only root may read them, and no release depends on them.
    with suppress(OSError, NodeFaultError):
        if is_counted and (descriptor := _counts(lease)) is not None:
            with closing(descriptor):
                return counts.read(descriptor)
    return lease.refusals


def unpin(lease: Lease) -> None:
    if lease.pin and os.path.exists(lease.pin):
        os.unlink(lease.pin)
