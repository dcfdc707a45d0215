"""`cgdev prepare`: what a node needs once after each boot."""

from contextlib import suppress

from cgdev.context import Context
from cgdev.errors import CgdevError, NodeFaultError, cause_with_path, warn
from cgdev.jobs import faults, guard


def prepare(context: Context) -> None:
    """Have the lazily made device files created, record the inventory, and put the guard back."""
    context.require_control("prepare the node")
    inventory = context.patient_scan(remember=False)
    failures = []
    for family, functions in inventory.claimed.items():
        try:
            if functions:
                inventory.providers[family].prepare(inventory.machine, functions)
        except (CgdevError, OSError, ValueError) as error:
            failures.append(f"cannot prepare the {family} devices: {cause_with_path(error)}")
    inventory = context.patient_scan(libraries=True)
    guard_settings = guard.look_up(context, inventory)
    with context.transaction() as ledger:
        guard.update(context, ledger, guard_settings)
        # The reboot has cleared some marks. Saving the marks records that in the history.
        with suppress(NodeFaultError):
            if marks_file := context.marks_file():
                marks_file.change(ledger.marks)
    # The scan made the vendors' libraries start the cards. The kernel log shows which ones failed.
    faults.collect(context)
    for device in context.with_marks(inventory.devices):
        if device.is_for_jobs and not device.in_service:
            warn(f"{device.name} is {device.state}: {device.reason}")
    if failures:
        raise NodeFaultError("; ".join(failures))
