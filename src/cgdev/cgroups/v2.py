"""Enforces a whitelist on cgroup v2, as one eBPF program beside those of other owners.

The program is attached, not linked: a link vanishes with the process that made it.
"""

from __future__ import annotations

import errno
import os

from cgdev.cgroups import bpf, program
from cgdev.errors import NodeFaultError, cause

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cgdev.whitelist import Whitelist

NAME = "cgdev"


def apply(path: str, whitelist: Whitelist) -> None:
    opened: list[int] = []

    def kept(descriptor: int) -> int:
        opened.append(descriptor)
        return descriptor

    step = "open"
    try:
        cgroup = kept(os.open(path, os.O_RDONLY | os.O_DIRECTORY))
        step = "load the device program for"
        new = kept(bpf.load(program.assemble(whitelist), NAME))

        step = "query the device programs of"
        attached, flags = bpf.query(cgroup)
        if attached and not flags & bpf.ALLOW_MULTI:
            raise NodeFaultError(
                f"cannot confine {path}: it has a device filter that allows no other beside it"
            )
        ours = []
        for program_id in attached:
            try:
                descriptor = kept(bpf.open_program(program_id))
            except (FileNotFoundError, PermissionError):
                continue  # It was detached just now, or SELinux hides it: another owner's.
            if bpf.describe(descriptor)[1] == NAME:
                ours.append(descriptor)
        hidden = [] if attached else _about_to_be_hidden(path, cgroup)

        # In this order the cgroup is at no moment wider than it was, or than it will be.
        step = "attach an ancestor's device program again to"
        for program_id in hidden:
            bpf.attach(cgroup, kept(bpf.open_program(program_id)))
        step = "attach the device program to"
        if ours and _replace(cgroup, new, ours[0]):
            del ours[0]
        else:
            bpf.attach(cgroup, new)
        step = "detach the earlier device program from"
        for descriptor in ours:
            bpf.detach(cgroup, descriptor)

        step = "read back the device programs of"
        if bpf.describe(new)[0] not in bpf.query(cgroup)[0]:
            raise NodeFaultError(f"the device program is not on {path} after it was attached")
    except OSError as error:
        raise NodeFaultError(f"cannot {step} {path}: {cause(error)}") from None
    finally:
        for descriptor in opened:
            os.close(descriptor)


def _replace(cgroup: int, new: int, old: int) -> bool:
    """Swap in one step. Linux before 5.6 cannot, and says EINVAL."""
    try:
        bpf.attach(cgroup, new, bpf.ALLOW_MULTI | bpf.REPLACE, old)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


def _about_to_be_hidden(path: str, cgroup: int) -> list[int]:
    """The inherited programs that would stop running once this cgroup has one of its own.

    Only those attached with ALLOW_MULTI go on. An ancestor above a container's cgroup namespace
    cannot be asked how it attached, so its programs count as hidden: running one twice is safe.
    """
    hidden = bpf.query(cgroup, effective=True)[0]
    device = os.fstat(cgroup).st_dev
    while hidden and path != "/" and os.stat(path := os.path.dirname(path)).st_dev == device:
        ancestor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            attached, flags = bpf.query(ancestor)
        finally:
            os.close(ancestor)
        if flags & bpf.ALLOW_MULTI:
            hidden = [program_id for program_id in hidden if program_id not in attached]
        elif attached and not flags & bpf.ALLOW_OVERRIDE:
            raise NodeFaultError(
                f"cannot confine a job below {path}: its device filter was attached with no flag, "
                "so the kernel allows none below it"
            )
    return list(dict.fromkeys(hidden))
