"""Picks a job's devices from those of the vnodes that PBS has put it on."""

from __future__ import annotations

from collections import Counter

from cgdev.context import Context
from cgdev.hardware.inventory import Inventory
from cgdev.jobs import release
from cgdev.model.devices import Device, Request
from cgdev.plan import placement
from cgdev.schedulers.openpbs import counts, host, protocol


def request(context: Context, call: protocol.HookCall, inventory: Inventory) -> Request:
    """A request that names devices where the vnodes' shares are known, and otherwise counts."""
    devices = release.current_ledger(context).annotate(inventory.devices)
    gpus: Counter[str] = Counter()
    npus: Counter[str] = Counter()
    for vnode, ngpus, nnpus in protocol.local_chunks(call):
        gpus += Counter({vnode: ngpus})
        npus += Counter({vnode: nnpus})

    asked = [*((vnode, "ngpus") for vnode in gpus), *((vnode, "nnpus") for vnode in npus)]
    if not all(counts.has_site_count(context, *each) for each in asked):
        # The site has given the vnode its count since the server was last asked.
        host.publish(context, call, must_ask=True)

    def pick(among: list[Device], part: Request) -> list[str]:
        offered = [
            d if d in among or d.state != "free" else d._replace(state="busy") for d in devices
        ]
        return [d.id for d in placement.choose(offered, part, inventory.providers)]

    whole, named = protocol.request(call), []
    if (own := counts.shares(context, devices, "ngpus")).keys() >= gpus.keys():
        named += [name for vnode, n in gpus.items() for name in pick(own[vnode], Request(gpus=n))]
        whole = whole._replace(gpus=0)
    if (own := counts.shares(context, devices, "nnpus")).keys() >= npus.keys():
        # A vendor's rule holds for all of a job's NPUs together.
        named += pick([npu for vnode in npus for npu in own[vnode]], Request(npus=whole.npus))
        whole = whole._replace(npus=0)
    return whole._replace(ids=tuple(named))
