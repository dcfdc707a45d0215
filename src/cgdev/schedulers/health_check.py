"""`cgdev reset --auto`, which the timer runs: a health check, and what the scheduler must learn."""

from collections.abc import Callable

from cgdev.context import Context
from cgdev.diagnose import state_files
from cgdev.health.monitor import HealthCheck
from cgdev.model.findings import Finding
from cgdev.schedulers import availability


def run(context: Context, dry_run: bool, progress: Callable[[str], None]) -> list[Finding]:
    check = HealthCheck(context, dry_run)
    # With no record, the cards are another machine's and say nothing of this node.
    if dry_run or context.record() is None:
        return check.finish(progress)
    state_files.catch_up(context)
    # The scheduler comes first, or it would send a job to a card that is marked already.
    findings = availability.reconcile(context, marks=check.planned)
    findings += check.finish(progress)
    return findings + availability.reconcile(context) if check.has_reset else findings
