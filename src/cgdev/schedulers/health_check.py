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
    # A fault goes to the scheduler first, or it would send a job to a card that is marked.
    has_fault = check.planned.faults or check.planned.resets
    findings = availability.reconcile(context, planned=check.planned) if has_fault else []
    findings += check.finish(progress)
    return findings + [each for each in availability.reconcile(context) if each not in findings]
