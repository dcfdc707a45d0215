"""The kernel's side: where the cgroups are, their life, and the two ways to enforce a whitelist."""

from __future__ import annotations

from collections.abc import Iterable

from cgdev.cgroups import program, v1, v2
from cgdev.model.whitelist import Whitelist


def apply(path: str, version: int, whitelist: Whitelist) -> None:
    """Make a cgroup that cgdev made allow exactly this, within what its ancestors allow."""
    if version == 1:
        v1.apply(path, whitelist)
    else:
        v2.apply(path, program.assemble(whitelist))


def narrow(path: str, version: int, whitelist: Whitelist, known: Iterable[tuple[int, int]]) -> None:
    """Make another owner's cgroup refuse what this does not allow, and keep that owner's rules.

    `known` holds the numbers of the accelerators' nodes, which v1 may have to refuse one by one.
    """
    if version == 1:
        v1.narrow(path, whitelist, known)
    else:
        apply(path, version, whitelist)
