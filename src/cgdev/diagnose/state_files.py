"""What can be wrong with the state files themselves, and the way out of each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress

from cgdev.cgroups import labels
from cgdev.context import Context
from cgdev.diagnose.drift import REPAIR
from cgdev.errors import NodeFaultError, some
from cgdev.jobs import release
from cgdev.model.findings import Finding, fault, ok, warning
from cgdev.state.lasting import LastingFile
from cgdev.state.ledger import recover
from cgdev.state.marks import Marks
from cgdev.state.store import DamagedError
from cgdev.system import syslog


def check(context: Context) -> Iterator[Finding]:
    for file, load, _, _ in _lasting_files(context):
        try:
            load()
        except NodeFaultError as error:
            yield fault("state-damaged", str(error), None)
        if file.is_unsaved:
            message = f"{file.path} could not be written, so its changes end with this boot"
            yield warning("state-unsaved", message, f"make room for it, and {REPAIR}")

    labelled = labels.search(context.run_directory)
    # Read after the search, the ledger lacks only the jobs that have ended meanwhile.
    ledger = context.ledger()
    ledger.add_lost(labelled)
    for lease in ledger.active:
        with suppress(*release.UNKNOWN):
            if lease.lost and release.members(lease.cgroups):
                devices = some([device.name for device in lease.devices]) or "no device"
                message = f"job {lease.job} runs with {devices}, but the ledger lost its lease"
                yield fault("lease-lost", message, REPAIR, job=lease.job)


def repair(context: Context) -> Iterator[Finding]:
    if kept := recover(context.run_directory):
        yield ok("repaired", f"restored the ledger from its backup; the damaged one is {kept}")

    for file, load, start_again, loss in _lasting_files(context):
        with context.lock():
            try:
                load()
                file.catch_up()
                continue
            except DamagedError:
                was_unsaved = file.is_unsaved
                message = f"set the damaged {file.set_aside('damaged')} aside; "
                message += f"{file.path} is in use again" if was_unsaved else loss
                if not was_unsaved:
                    start_again()
            except NodeFaultError:
                continue  # The check reports it.
        syslog.log(syslog.WARNING, message)
        yield ok("repaired", message)

    labelled = labels.search(context.run_directory)
    with context.transaction() as ledger:
        ledger.add_lost(lease for lease in labelled if release.members(lease.cgroups))
        found = [lease for lease in ledger.active if lease.lost and not release.is_finished(lease)]
        for lease in found:
            ledger.put(lease._replace(lost=False))
    for lease in found:
        yield ok("repaired", f"restored the lease of job {lease.job}", job=lease.job)


def _lasting_files(
    context: Context,
) -> Iterator[tuple[LastingFile, Callable[[], object], Callable[[], None], str]]:
    """Each with the way to read it, the way to empty it, and what is lost by that."""
    if (record := context.record()) and (marks := context.marks_file()):
        yield record.file, record.load, lambda: record.save([]), "the cards are named again"
        loss = "every device is in service again, so set offline those that should be"
        yield marks.file, marks.load, lambda: marks.save(Marks()), loss
