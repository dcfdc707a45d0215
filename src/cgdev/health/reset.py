"""The reset of one group, from marking its cards to putting them back into service.

A reset runs in a worker that leads its own session. So Ctrl-C cannot stop a reset half way, and the
next health check can tell whether any process of a killed reset is still running.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable

from cgdev.context import Context
from cgdev.errors import BusyError, CgdevError, cause_with_path
from cgdev.hardware.inventory import Inventory
from cgdev.health import decision, groups, readings
from cgdev.jobs import faults, guard
from cgdev.model.devices import RESTART_LEVELS, Device, Health
from cgdev.model.findings import Finding, fault, ok, warning
from cgdev.state.marks import Fault, Marks, Reset, Why
from cgdev.system import forked, processes, programs, syslog
from cgdev.system.files import boot_id

HOOK_SECONDS = {"pre": 10.0, "custom": 300.0, "after": 10.0}
BOOT_SECONDS, POLL_SECONDS = 480.0, 1.0
# Why a reset is made. SETTLE only finishes a reset that was interrupted.
BY_HAND, AUTOMATIC, SETTLE = "by hand", "automatic", "settle"

Progress = Callable[[str], None]


def side_by_side(resets: list[GroupReset]) -> list[Finding]:
    calls = [reset.start() for reset in resets]
    findings = []
    for call in calls:
        try:
            findings += [Finding(**finding) for finding in call.result(None)]
        except CgdevError as error:
            remedy = "cgdev reset --auto finishes a reset that was interrupted"
            findings.append(fault("reset-failed", str(error), remedy))
    return findings


class GroupReset:
    def __init__(
        self,
        context: Context,
        inventory: Inventory,
        group: list[Device],
        why: str,
        progress: Progress,
    ) -> None:
        """Raises ConfigError for a hook that cannot be trusted, before anything is changed."""
        self._context, self._inventory, self._root = context, inventory, inventory.machine
        self._group, self._why, self._progress = group, why, progress
        self._provider = inventory.providers[group[0].family]
        config = context.config
        hooks = config.reset_pre_hooks, config.reset_custom_hooks, config.reset_after_hooks
        self._hooks = {s: [*map(programs.trusted, paths)] for s, paths in zip(HOOK_SECONDS, hooks)}
        self._findings: list[Finding] = []
        # `_readings` is what the drivers report. `_health` adds the faults in the kernel log.
        self._readings: dict[str, Health] = {}
        self._health: dict[str, Health] = {}
        self._hook_failed_good_reset = False
        self.names = groups.names(group)

    def start(self) -> forked.Call:
        """The worker's result is the findings, as JSON."""
        return forked.Call(f"the reset of {self.names}", self._carry_out, detached=True)

    def _carry_out(self) -> list[dict[str, str | None]]:
        try:
            self._mark()
        except BusyError as error:
            return [ok("reset-put-off", f"{self.names} not reset: {error}").as_json()]
        syslog.log(syslog.WARNING, f"reset devices={self.names.replace(' ', '')}: {self._why}")
        if self._why == SETTLE:
            failure = self._wait_for_boot()
        else:
            self._run_hooks("pre", None)
            own_failure = self._reset() or self._wait_for_boot()
            if not own_failure:
                self._clear_log()
            failure = self._run_hooks("custom", own_failure)
            if own_failure and not failure:
                self._clear_log()  # A hook has done the reset.
        self._run_hooks("after", failure)
        outcome = self._finish(failure)
        syslog.log(syslog.ERROR if outcome.severity == "fault" else syslog.INFO, outcome.message)
        return [finding.as_json() for finding in (*self._findings, outcome)]

    def _mark(self) -> None:
        context, ids = self._context, [member.identity for member in self._group]
        if self._why != SETTLE:
            self._readings = readings.read(self._inventory, self._group)
            # No lock keeps out a process that has no lease, so check for processes last.
            if reason := groups.why_in_use(self._inventory, self._group):
                raise BusyError(reason)
        worker = processes.find(os.getpid())
        assert worker is not None
        with context.transaction() as ledger:
            marks, now = ledger.marks, context.now()
            self._health = marks.with_log(self._readings)
            if reason := groups.why_taken(ledger, self._group):
                raise BusyError(reason)
            if self._why == SETTLE and not all(i in marks.resets for i in ids):
                raise BusyError("another health check has settled it")
            if self._why == AUTOMATIC:
                marks = self._spend_budget(marks, groups.released(ledger, self._group), now)
            mine = dict.fromkeys(ids, Reset(worker, boot_id()))
            ledger.marks = marks._replace(resets={**marks.resets, **mine})

    def _spend_budget(self, marks: Marks, released: dict[str, float], now: float) -> Marks:
        """Decide again under the lock, which the health check did not hold, and spend a reset."""
        faulty = [i for i, health in self._health.items() if health.level in RESTART_LEVELS]
        if not faulty:
            raise BusyError("its health has changed")
        ids = tuple(member.identity for member in self._group)
        seen = decision.Observations(self._readings, dict.fromkeys(faulty, ids), released=released)
        if not decision.decide(marks, seen, now, automatic=True)[1]:
            raise BusyError("it is no longer due")
        return decision.spend(marks, faulty, now)

    def _reset(self) -> str | None:
        self._progress(f"{self.names}: resetting")
        try:
            self._provider.reset(self._root, self._group)
        except Exception as error:
            return cause_with_path(error)
        return None

    def _clear_log(self) -> None:
        """Clear the faults logged so far, which the reset cured. A later fault fails the reset."""
        faults.collect(self._context)
        with self._context.transaction() as ledger:
            ledger.marks = ledger.marks.without_log([card.identity for card in self._group])

    def _wait_for_boot(self) -> str | None:
        start = time.monotonic()
        while True:
            # Sleep first: just after the reset, a card can still report its previous boot.
            time.sleep(POLL_SECONDS)
            trouble, waited = self._why_not_booted(), time.monotonic() - start
            if trouble is None:
                return None
            if waited >= BOOT_SECONDS:
                return f"it has not booted in {BOOT_SECONDS:g} s ({trouble})"
            self._progress(
                f"{self.names}: waiting for the boot, {waited:.0f} of {BOOT_SECONDS:g} s"
            )

    def _why_not_booted(self) -> str | None:
        try:
            return None if self._provider.has_booted(self._root, self._group) else "still starting"
        # A card that is starting gives errors too.
        except Exception as error:
            return cause_with_path(error)

    def _run_hooks(self, stage: str, failure: str | None) -> str | None:
        """Run a stage's hooks, and return the reset's failure. Only a custom hook changes that."""
        for hook in self._hooks[stage]:
            self._progress(f"{self.names}: running {hook}")
            devices = [
                {
                    **member.as_json(),
                    **self._health.get(member.identity, Health("unknown")).as_json(),
                }
                for member in self._group
            ]
            given = {"schema": 1, "stage": stage, "devices": devices, "error": failure}
            try:
                programs.output([hook], HOOK_SECONDS[stage], json.dumps(given).encode())
                result = None
            except CgdevError as error:
                result = str(error)
                message = f"the {stage} hook failed for {self.names}: {error}"
                self._findings.append(warning("reset-hook", message, f"fix {hook}"))
            if stage == "custom":
                self._hook_failed_good_reset = bool(result) and (
                    self._hook_failed_good_reset or not failure
                )
                failure = result
        return failure

    def _finish(self, failure: str | None) -> Finding:
        context, ids = self._context, [member.identity for member in self._group]
        # A reset removes the device files and makes them again, perhaps with other numbers.
        inventory = context.patient_scan(libraries=True)
        now = readings.cards(inventory)
        health = readings.read(inventory, [now[i] for i in ids if i in now])
        faults.collect(context)
        known = context.ledger().marks
        health = known.with_log(health)
        unhealthy = [
            f"{now[i].name} has the health level {h.level} ({h.summary})"
            for i, h in health.items()
            if not (h.in_service or decision.is_waived(known, i, h))
        ]
        operator = Why.HOOK_FAILED if self._hook_failed_good_reset else None
        trouble = failure or self._why_not_booted() or "; ".join(unhealthy)
        guard_settings = guard.look_up(context, inventory)
        with context.transaction() as ledger:
            marks = ledger.marks
            left = {i: each for i, each in marks.faults.items() if i not in ids}
            if trouble:
                reason = f"after a reset, {trouble}"
                for i, each in health.items():
                    level = "reset-failed" if each.in_service else each.level
                    left[i] = Fault(level, reason, None, operator, awaits_boot=True)
            resets = {i: each for i, each in marks.resets.items() if i not in ids}
            marks = marks._replace(faults=left, resets=resets)
            ledger.marks = marks
            ledger.save()
            guard.update(context, ledger, guard_settings)
        if trouble:
            message = f"the reset of {self.names} failed: {trouble}"
            return fault("reset-failed", message, "cgdev online restores the healthy cards")
        parts = (d for d in inventory.devices if d.card_identity in ids)
        if offline := [d for d in parts if marks.applied_to(d).state == "offline"]:
            rest = f"{groups.names(offline)} stays offline until cgdev online"
            return ok("reset", f"{self.names} reset; {rest}")
        return ok("reset", f"{self.names} reset, and back in service")
