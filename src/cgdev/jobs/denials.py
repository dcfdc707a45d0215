"""Names the devices in a job's counts of refused opens, which the kernel knows only by number."""

from __future__ import annotations

from dataclasses import dataclass

from cgdev.context import Context
from cgdev.errors import CgdevError
from cgdev.hardware.sysroot import Sysroot
from cgdev.model.whitelist import Rule


@dataclass
class Refusal:
    type: str
    major: int
    minor: int
    path: str | None
    count: int

    @property
    def label(self) -> str:
        return self.path or f"{self.type}{self.major}:{self.minor}"


def named(context: Context, counts: dict[str, int]) -> list[Refusal]:
    """The most refused first. It makes no scan, since a release must not wait for a driver."""
    try:
        cards = context.recorded() if counts else []
    except CgdevError:
        cards = []
    paths = {("c", node.major, node.minor): node.path for card in cards for node in card.nodes}
    refusals = []
    for device, count in counts.items():
        rule = Rule.parse(device)
        key = rule.type, rule.first, rule.minor or 0
        refusals.append(Refusal(*key, paths.get(key) or _path(context, *key), count))
    return sorted(refusals, key=lambda refusal: -refusal.count)


def _path(context: Context, kind: str, major: int, minor: int) -> str | None:
    directory = f"/sys/dev/{'char' if kind == 'c' else 'block'}/{major}:{minor}"
    try:
        name = Sysroot(context.sysroot).fields(f"{directory}/uevent", "=").get("DEVNAME")
    except (OSError, CgdevError):
        return None
    return name and f"/dev/{name}"
