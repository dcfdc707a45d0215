"""The events of the host: tell PBS how many devices it may hand out, and clear up after it."""

from __future__ import annotations

from cgdev import reaping
from cgdev.schedulers.openpbs import protocol, stages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cgdev.devices import Device
    from cgdev.site import Site

RESOURCES = {"ngpus": "gpu", "nnpus": "npu"}


def startup(site: Site, call: protocol.Call) -> None:
    """PBS subtracts its own jobs' devices from these counts, and knows of no other holder."""
    ledger = site.ledger()
    devices = ledger.annotate(site.scan().devices)

    def usable(device: Device) -> bool:
        if site.config.audit:
            return device.working  # Unconfined jobs make devices look busy.
        if device.state == "leased":
            return all(ledger.leases[job].scheduler == protocol.SCHEDULER for job in device.jobs)
        return device.state == "free"

    counts = {}
    for resource, kind in RESOURCES.items():
        every = [device for device in devices if device.kind == kind]
        counts[resource] = sum(map(usable, [d for d in every if not d.integrated] or every))
    protocol.answer(counts=counts)


def periodic(site: Site, call: protocol.Call) -> None:
    known, listed = protocol.known_to_hook(call), set(call.jobs)
    reaping.sweep(site, lambda lease: known(lease) and lease.job not in listed)
    with site.lock():
        stages.forget_all_but(site, listed)
    startup(site, call)
