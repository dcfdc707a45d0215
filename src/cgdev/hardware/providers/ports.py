"""The ports of an RDMA adapter: their sysfs files, their state, and the adapter's health."""

from __future__ import annotations

from typing import Any

from cgdev.hardware.providers.base import Reading, silent
from cgdev.hardware.sysroot import Content, Sysroot
from cgdev.model import fabric
from cgdev.model.devices import Device, Health

VERBS_FILES, SLINGSHOT_FILES = ("link_layer", "state", "rate"), ("operstate", "speed")


def files(root: Sysroot, adapter: Device) -> list[str]:
    if not adapter.details:
        return []
    if adapter.details["verbs"]:
        top = f"{adapter.directory}/infiniband/{adapter.details['interface']}/ports"
        return [f"{top}/{port}/{name}" for port in root.numbered(top) for name in VERBS_FILES]
    top = f"{adapter.directory}/net"
    return [f"{top}/{link}/{name}" for link in root.names(top)[:1] for name in SLINGSHOT_FILES]


def added(adapter: Device, paths: list[str], contents: list[Content] | None) -> Device:
    """The adapter with its ports. `contents` are from its `files`, or None for no answer."""
    if not adapter.details:
        return adapter
    if paths and contents is None and adapter.working:
        adapter = silent(adapter, "its driver")
    by_port: dict[str, dict[str, str | None]] = {}
    for path, content in zip(paths, contents or [None] * len(paths)):
        *_, port, name = path.split("/")
        # Drivers answer EINVAL for the rate of a link that is down.
        by_port.setdefault(port, {})[name] = content if isinstance(content, str) else None
    read = _verbs_port if adapter.details["verbs"] else _slingshot_port
    ports = [read(port, texts) for port, texts in by_port.items()]
    notes = {**adapter.notes, **fabric.as_notes(ports)}
    return adapter._replace(details={**adapter.details, "ports": ports}, notes=notes)


def _verbs_port(port: str, texts: dict[str, str | None]) -> dict[str, Any]:
    return {"port": int(port), **texts, "state": (texts["state"] or "UNKNOWN").split()[-1]}


def _slingshot_port(link: str, texts: dict[str, str | None]) -> dict[str, Any]:
    speed = texts["speed"] or ""
    return {
        "port": 1,
        "link_layer": "Slingshot",
        "state": "ACTIVE" if texts["operstate"] == "up" else "DOWN",
        "rate": f"{int(speed) / 1000:g} Gb/sec" if speed.isdecimal() else None,
    }


def health(adapter: Device) -> Reading:
    """A port that has never been active has no cable, and is no fault."""
    if not adapter.details.get("ports"):
        return "its driver shows no port"
    active, down = fabric.active_ports(adapter), fabric.lost_ports(adapter)
    if not down:
        return Health("healthy") if active else Health("not-handled", ("no-link",))
    codes = tuple(f"port-down={port}" for port in down)
    message = f"port {' and '.join(map(str, down))} was active, and is down"
    return Health("sub-healthy" if active else "pre-isolated", codes, message)
