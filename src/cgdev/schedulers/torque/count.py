"""Lowers the server's count of the node's GPUs while cards are out of service."""

from __future__ import annotations

from collections.abc import Mapping

from cgdev.context import Context
from cgdev.errors import NodeFaultError, warn
from cgdev.model.devices import Device
from cgdev.schedulers import pbsnodes
from cgdev.schedulers.client import run
from cgdev.schedulers.torque import slots
from cgdev.state.lasting import LastingFile


def follow(context: Context, node: str, wanted: Mapping[Device, str]) -> set[str] | None:
    """As `Scheduler.drain_devices`."""
    file = LastingFile("torque-count", context.lib_directory, context.run_directory)
    kept = file.load(dict) or {}
    inventory = context.scan()
    known = slots.cards(inventory, context.with_marks(inventory.devices))
    numbered = {gpu.card_id for card in known.values() for gpu in card}
    out = {card.card_id: card.name for card in wanted if card.card_id in numbered}
    if not (out or kept.get("lowered")):
        return None
    now = pbsnodes.torque_count(node, "gpus")
    if not now:
        return None
    # Any other count than cgdev's own is the site's.
    sites = kept["sites"] if now in kept.get("lowered", ()) else now
    good = sum(card[0].card_id not in out for card in slots.good(known).values())
    # Torque takes no count of 0, so the last card's fault drains the node.
    target = min(sites, max(good, 1)) if out else sites
    if target != now:
        # First, as the server may make the change and its answer still be lost.
        _keep(context, file, sites, [now, target])
        try:
            run("qmgr", "-c", f"set node {node} gpus = {target}")
        except NodeFaultError as error:
            if target > now:
                raise
            warn(f"cannot lower the count of GPUs; is root on this node an operator? {error}")
            return None
    _keep(context, file, sites, [target])
    return set(out.values()) if good else None


def _keep(context: Context, file: LastingFile, sites: int, ours: list[int]) -> None:
    with context.lock():
        file.save({"sites": sites, "lowered": [count for count in ours if count != sites]})
