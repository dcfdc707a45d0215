"""Drains a device, or else its node, while it is faulty, and undoes that drain and no other.

A drain of cgdev's is known by its reason. Whoever gives it another reason has taken it over.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from cgdev.context import Context
from cgdev.errors import CgdevError, some, warn
from cgdev.health import monitor
from cgdev.model.devices import Device
from cgdev.model.findings import Finding
from cgdev.schedulers import interface
from cgdev.schedulers.client import host_name
from cgdev.system import cache

OURS = "cgdev: "
# How the reason starts after a job's start has failed, whose cause a health check may not see.
AFTER_START = f"{OURS}job "


def tend(context: Context, dry_run: bool, progress: Callable[[str], None]) -> list[Finding]:
    """One health check, and all that the scheduler must learn of it."""
    findings = monitor.automatic(context, dry_run, _tell, progress)
    return findings if dry_run else findings + _resume(context)


def _tell(context: Context, faulty: Mapping[Device, str], offline: Iterable[Device]) -> list[str]:
    """Drain what is out of service, and resume the rest. Returns what was done.

    An administrator's `offline` drains no whole node.
    """
    done = _tell_of_devices(context, {**dict.fromkeys(offline, "offline"), **faulty})
    alone = drained_alone(context)
    names = [f"{card.name} {why}" for card, why in faulty.items() if card.name not in alone]
    return [*done, *filter(None, [_tell_of_node(context, some(names) if names else None)])]


def after_marking(context: Context) -> None:
    """For `offline` and `online`, which succeed whatever the scheduler does."""
    if context.record() is None:
        return
    try:
        if context.config.reset_drain:
            faulty, offline = monitor.out_of_service(context.ledger().marks, context.scan())
            _tell_of_devices(context, {**dict.fromkeys(offline, "offline"), **faulty})
    except CgdevError as error:
        warn(f"the scheduler is not told: {error}")
    for finding in _resume(context):
        if finding.severity != "ok":
            warn(finding.message)


def _resume(context: Context) -> list[Finding]:
    if context.record() is None:
        return []
    return [
        found for name in interface.SCHEDULERS for found in interface.load(name).resume(context)
    ]


def drained_alone(context: Context) -> list[str]:
    """The names of the devices that the scheduler has drained for cgdev."""
    return list((cache.load(_told_path(context), None) or {}).get("drained", ()))


def forget_devices(context: Context) -> None:
    """The next health check then tells the scheduler of them again."""
    Path(_told_path(context)).unlink(missing_ok=True)


def is_meant(reason: str, only: Sequence[str]) -> bool:
    """Is this drain of cgdev's one to undo? `only` has the reasons of failed starts."""
    # A scheduler may have cut it short.
    return (
        any(own.startswith(reason) for own in only) if only else not reason.startswith(AFTER_START)
    )


def _told_path(context: Context) -> str:
    return f"{context.run_directory}/drained.json"


def node_name(context: Context) -> str:
    return context.config.reset_node_name or host_name()


def _tell_of_devices(context: Context, wanted: Mapping[Device, str]) -> list[str]:
    """While all is well the scheduler is asked only once. It may lose what it is told of faults."""
    reasons = {device.name: why for device, why in wanted.items()}
    if not reasons and cache.load(_told_path(context), None) == {"wanted": {}, "drained": []}:
        return []
    before, scheduler = set(drained_alone(context)), interface.load(str(context.config.reset_drain))
    now = scheduler.drain_devices(context, node_name(context), wanted) or set()
    cache.save(_told_path(context), None, {"wanted": reasons, "drained": sorted(now)})
    return [
        *(f"drained {name}: {reasons[name]}" for name in sorted(now - before) if name in reasons),
        *(f"resumed {name}" for name in sorted(before - now) if now <= reasons.keys()),
    ]


def _tell_of_node(context: Context, reason: str | None) -> str | None:
    # This file spares the scheduler a question from every node each time. It records the
    # absence of a drain, so that no kill, full disk or lost state leaves one forgotten.
    undrained = Path(context.run_directory, "undrained")
    if reason is None and undrained.exists():
        return None
    undrained.unlink(missing_ok=True)
    name = node_name(context)
    wanted = None if reason is None else OURS + reason
    changed = interface.load(str(context.config.reset_drain)).drain(name, wanted)
    if reason is not None:
        return f"drained the node {name}: {reason}" if changed else None
    with suppress(OSError):  # Then the next health check asks again.
        undrained.touch()
    return f"resumed the node {name}" if changed else None
