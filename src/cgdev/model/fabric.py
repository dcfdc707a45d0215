"""The ports of the RDMA adapters, and which of them are on the node's best fabric.

Every node of a job must come to the same answer, so a port that has gone down still counts.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from cgdev.model.devices import Device

ETHERNET = "Ethernet"
# A port's link layer, and its rate in Gb/s, or 0.
Link = tuple[str, float]


def as_notes(ports: Iterable[dict[str, Any]]) -> dict[str, list[Any]]:
    return {
        f"port{port['port']}": [port["link_layer"] or "", _gigabits(port["rate"])]
        for port in ports
        if port["state"] == "ACTIVE"
    }


def _gigabits(rate: str | None) -> float:
    number = (rate or "").partition(" ")[0]
    return float(number) if number.replace(".", "", 1).isdecimal() else 0.0


def once_active(adapter: Device) -> dict[int, Link]:
    notes = {**adapter.notes, **as_notes(adapter.details.get("ports", ()))}
    return {int(key[4:]): (link[0], link[1]) for key, link in notes.items() if key[:4] == "port"}


def active_ports(adapter: Device) -> list[int]:
    """The adapter's active ports. If it shows none, as in an XML file, port 1 counts as active."""
    ports = adapter.details.get("ports") or [{"port": 1, "state": "ACTIVE"}]
    return [port["port"] for port in ports if port["state"] == "ACTIVE" and adapter.working]


def lost_ports(adapter: Device) -> list[int]:
    return [] if adapter.is_silent else sorted(once_active(adapter).keys() - active_ports(adapter))


def best_ports(adapters: Sequence[Device]) -> dict[str, list[int]]:
    """The active ports on the best fabric, by the ids of the adapters that have any."""
    members = members_of_best(adapters)
    found = {a.id: [p for p in active_ports(a) if p in members.get(a.id, ())] for a in adapters}
    return {identity: ports for identity, ports in found.items() if ports}


def members_of_best(adapters: Sequence[Device]) -> dict[str, list[int]]:
    """As `best_ports`, but with the ports that were once active and are down now."""
    rates: dict[str, list[float]] = {}
    for layer, rate in (link for adapter in adapters for link in once_active(adapter).values()):
        rates.setdefault(layer, []).append(rate)
    best = max(rates, key=lambda layer: (layer != ETHERNET, sum(rates[layer])), default="")
    # Beside another fabric, Ethernet is taken for storage or management, unless it is faster.
    if ETHERNET in rates and all(f(rates[ETHERNET]) > f(rates[best]) > 0 for f in (max, sum)):
        best = ETHERNET

    def ports(adapter: Device) -> list[int]:
        links = once_active(adapter)
        # A port that is far slower is on another network of the same kind.
        fast = (p for p, (_, rate) in links.items() if not 0 < 2 * rate < max(rates[best]))
        return [port for port in fast if links[port][0] == best] if links else active_ports(adapter)

    return {adapter.id: found for adapter in adapters if (found := ports(adapter))}
