"""The events of the host: tell PBS how many devices it may hand out, and clear up after it."""

from cgdev.context import Context
from cgdev.jobs import release
from cgdev.model.devices import Device, countable
from cgdev.schedulers.openpbs import protocol
from cgdev.state.stages import Stages

# The daemon lists a job only once the server has committed it, some time after its begin.
COMMIT_SECONDS = 600
RESOURCES = {"ngpus": "gpu", "nnpus": "npu"}


def startup(context: Context, call: protocol.HookCall) -> None:
    """PBS subtracts its own jobs' devices from these counts, and knows of no other holder."""
    ledger = context.ledger()
    devices = ledger.annotate(context.scan(pace="patient").devices)

    def usable(device: Device) -> bool:
        if context.config.audit:
            return device.working  # Unconfined jobs make devices look busy.
        if device.state == "leased":
            return all(ledger.leases[job].scheduler == protocol.SCHEDULER for job in device.jobs)
        return device.state == "free"

    counts = {}
    for resource, kind in RESOURCES.items():
        counts[resource] = sum(usable(d) for d in countable(devices) if d.kind == kind)
    protocol.answer(counts=counts)


def periodic(context: Context, call: protocol.HookCall) -> None:
    known, listed = protocol.known_to_hook(context, call), set(call.jobs)
    release.sweep(context, lambda lease: known(lease) and lease.job not in listed)
    stages = Stages(context.run_directory, protocol.SCHEDULER)
    stages.forget_all_but(listed, before=context.now() - COMMIT_SECONDS)
    startup(context, call)
