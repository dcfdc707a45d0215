"""What the scheduler should believe of this node. No other module tells it that.

Other code only adds a cause: it marks a card, or reports a start that has failed. `reconcile` drops
the causes that are gone, works out what the rest call for, and tells the scheduler the difference.

- A card that is out of service is kept from jobs alone where the scheduler can do that: by a
  drain of that GPU, or by a lower count. Otherwise a faulty card drains the node, and a card that
  an administrator has set offline does not. Cards count only where `reset.drain` is set.
- A failed start drains the node until a like job could start.

A drain is cgdev's if its reason starts with "cgdev: ". Such a reason is rewritten to name today's
causes, and the drain is undone when the last cause is gone. Any other drain is left as it is.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from cgdev.context import Context
from cgdev.errors import CgdevError, printable, some, warn
from cgdev.jobs import faults
from cgdev.model.devices import Device, whole_cards
from cgdev.model.findings import Finding, fault, ok, warning
from cgdev.schedulers import interface
from cgdev.schedulers.client import host_name
from cgdev.schedulers.interface import OURS, Node, Status
from cgdev.state.availability import Availability, FailedStart, Told
from cgdev.state.marks import Marks
from cgdev.system import forks, syslog
from cgdev.system.files import boot_id, make_directory
from cgdev.system.waiting import attempts

LONGEST_REASON = 200
# For this long, a drain may still arrive: from a command that was killed, or through a hook.
LATE_SECONDS = 120
# Beyond this, whoever has the turn is waiting for a scheduler that is down.
TURN_SECONDS = 15
PASSED_ON = ("PATH", "SLURM_CONF", "PBS_DEFAULT", "PBS_CONF_FILE")
OFFLINE = "offline"


def add_failed_start(
    node: Node, job: str, error: CgdevError, facts: Mapping[str, Any] | None
) -> list[Finding]:
    """Take the node out. With no `facts`, it stays out until an administrator resumes it."""
    start = FailedStart(reason_for(job, error), node.scheduler, node.name, facts)
    with _turn(node.context):
        return _Pass(node, None, start).run()


def reconcile(
    context: Context, only: Node | None = None, marks: Marks | None = None
) -> list[Finding]:
    """For every node that has a cause or a drain, or `only` one. `marks` are yet to be saved."""
    context.require_control("tell the scheduler of this node")
    if context.availability().load().failed_starts:
        # No grant comes to a drained node, and so none tries a card that has failed to start.
        with suppress(CgdevError):
            faults.collect(context)
    with _turn(context):
        nodes = [only] if only else _nodes(context)
        return [finding for node in nodes for finding in _Pass(node, marks).run()]


def is_pending(context: Context) -> bool:
    """Is a failed start, or a drain that may still arrive, to be watched? It asks no one."""
    state, now = context.availability().load(), context.now()
    return bool(state.failed_starts) or any(_is_recent(told, now) for told in state.told)


def _is_recent(told: Told, now: float) -> bool:
    return 0 <= now - told.drained_at < LATE_SECONDS


def after_marking(context: Context) -> None:
    """For `offline` and `online`, which succeed whatever the scheduler does."""
    if context.record():
        warn_of(reconcile(context))


def warn_of(findings: list[Finding]) -> None:
    for finding in findings:
        if finding.severity != "ok":
            warn(finding.message)


def reason_for(job: str, error: CgdevError) -> str:
    return _plain(f"job {job}: {error}")


def _plain(reason: str) -> str:
    """With none of the marks that the schedulers' commands, or their separators, would act on."""
    words = printable(reason).replace('"', "'").replace(" : ", ": ").replace(" | ", " ")
    return words[: LONGEST_REASON - len(OURS)].strip()


def _nodes(context: Context) -> list[Node]:
    config, nodes = context.last_valid_config(), dict[tuple[str, str], Node]()
    named = [(told.scheduler, told.node) for told in context.availability().load().told]
    if config.reset_drain:
        named.append((config.reset_drain, config.reset_node_name or host_name()))
    for scheduler, name in named:
        node: Node = interface.load(scheduler, "node").Node(context, name)
        if scheduler == config.reset_drain or not node.is_tended_by_its_hook:
            nodes.setdefault((scheduler, node.key(name)), node)
    return list(nodes.values())


@contextmanager
def _turn(context: Context) -> Iterator[None]:
    """One command at a time talks to the scheduler. No drain is left out for want of a turn."""
    with ExitStack() as stack:
        with suppress(OSError):
            make_directory(context.run_directory)
            path, flags = f"{context.run_directory}/availability.lock", os.O_RDWR | os.O_CREAT
            descriptor = stack.enter_context(forks.open_privately(path, flags, 0o600))
            for _ in attempts(TURN_SECONDS, 0.01, 0.2):
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
        yield


class _Pass:
    """Brings one node up to date. It records each change before it sends it."""

    def __init__(self, node: Node, marks: Marks | None, new: FailedStart | None = None) -> None:
        self._node, self._context, self._marks, self._new = node, node.context, marks, new
        self._file, self._findings = node.context.availability(), list[Finding]()
        self._state, config = self._file.load(), node.context.last_valid_config()
        self._follows_cards = (
            config.reset_drain == node.scheduler
            and node.key(config.reset_node_name or host_name()) == node.key(node.name)
            and node.context.record() is not None
        )
        self._starts = [start for start in self._state.failed_starts if self._is_mine(start)]
        # Why the marks or the cards cannot be read. No device is handed out meanwhile.
        self._unreadable: list[str] = []
        self._was_told = next(filter(self._is_mine, self._state.told), None)
        self._told = self._was_told or Told(node.name, node.scheduler)
        if new:
            self._starts = [*(start for start in self._starts if start.facts != new.facts), new]
            env = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
            self._told = self._told._replace(node=node.name, env=env)
        self._seen = [*self._state.failed_starts, *self._starts]
        node.env = self._told.env

    def run(self) -> list[Finding]:
        node, cards = self._node, self._cards_out() if self._follows_cards else {}
        look = f"{boot_id()} {node.scheduler} {node.name}"
        is_first_look = self._follows_cards and self._state.checked != look
        # While all is well, the scheduler is asked once a boot.
        is_due = bool(cards or self._unreadable or self._starts or self._was_told or is_first_look)
        if is_due:
            self._save(self._told)
        follows_devices = is_due and (self._follows_cards or self._told.devices)
        if node.publishes_counts or (follows_devices and not self._unreadable):
            self._withhold(cards)
        if not is_due:
            return self._findings
        self._starts = [start for start in self._starts if self._still_fails(start)]
        faulty = [
            f"{card.name} {why}"
            for card, why in cards.items()
            if why != OFFLINE and card.name not in self._told.devices
        ]
        of_cards = [some(faulty)] if faulty else self._unreadable
        try:
            self._drain_or_resume(of_cards)
        except CgdevError as error:
            is_wanted = bool(of_cards or self._starts)
            message = f"cannot {'drain' if is_wanted else 'resume'} the node {node.name}: {error}"
            self._report((fault if is_wanted else warning)("drain", message, "it is tried again"))
        is_recent = _is_recent(self._told, self._context.now())
        has_failed = any(finding.severity != "ok" for finding in self._findings)
        is_open = cards or of_cards or self._starts or self._told.devices or is_recent or has_failed
        self._save(self._told if is_open else None, look if is_first_look else None)
        return self._findings

    def _is_mine(self, entry: FailedStart | Told) -> bool:
        node = self._node
        return (entry.scheduler, node.key(entry.node)) == (node.scheduler, node.key(node.name))

    def _cards_out(self) -> dict[Device, str]:
        """Each with a word for why."""
        try:
            marks = self._marks or self._context.ledger().marks
            if not (marks.faults or marks.resets or marks.offline):
                return {}
            why = {
                **dict.fromkeys(marks.offline, OFFLINE),
                **dict.fromkeys(marks.resets, "resetting"),
                **{identity: each.level for identity, each in marks.faults.items()},
            }
            cards = whole_cards(self._context.scan(remember=False).devices)
            return {card: why[card.identity] for card in cards if card.identity in why}
        except CgdevError as error:
            self._unreadable.append(_plain(str(error)))
            return {}

    def _withhold(self, cards: Mapping[Device, str]) -> None:
        """Keep single cards from jobs, by draining GPUs or by lowering counts."""
        node, before = self._node, set(self._told.devices)
        try:
            now = node.drain_devices(cards)
            if plan := node.plan_counts(cards, self._state.counts.get(node.scheduler, {})):
                self._keep_counts(plan.meanwhile)
                if plan.counts:
                    node.set_counts(plan.counts)
                self._keep_counts(plan.afterwards)
                now |= plan.withheld
        except CgdevError as error:
            message = f"cannot keep single devices from jobs: {error}"
            self._report(warning("drain", message, "it is tried again"))
            now = before - {card.name for card in cards}
        self._told = self._told._replace(devices=sorted(now))
        why = {card.name: word for card, word in cards.items()}
        for name in sorted((now - before) & why.keys()):
            self._report(ok("drain", f"drained {name}: {why[name]}"))
        if now <= why.keys():  # Otherwise the scheduler has refused to resume one.
            for name in sorted(before - now - why.keys()):
                self._report(ok("drain", f"resumed {name}"))

    def _still_fails(self, start: FailedStart) -> bool:
        # The scheduler is about to act on the new failure, and must find cgdev's drain in place.
        if start is self._new or start.facts is None:
            return True
        return not self._node.is_startable(start.facts, self._told.devices)

    def _drain_or_resume(self, of_cards: list[str]) -> None:
        node = self._node
        shown = node.show()
        if not any(each.is_out and each.comment.startswith(OURS) for each in shown.values()):
            # An administrator has resumed the node, or has taken the drain over.
            self._starts = [s for s in self._starts if s.facts is not None or s is self._new]
        causes = [*(start.reason for start in self._starts), *of_cards]
        reason = (OURS + "; ".join(causes))[:LONGEST_REASON].strip() if causes else None
        comments = {
            name: _comment(status, reason, node.separator) for name, status in shown.items()
        }
        changes = {name: comment for name, comment in comments.items() if comment is not None}
        if changes and reason:
            self._told = self._told._replace(drained_at=self._context.now())
            self._save(self._told)
            node.drain(changes)
            self._report(ok("drain", f"drained the node {node.name}: {reason.removeprefix(OURS)}"))
        elif changes:
            node.undrain(changes)
            self._report(ok("drain", f"resumed the node {node.name}"))

    def _report(self, finding: Finding) -> None:
        self._findings.append(finding)
        syslog.log(syslog.ERROR if finding.severity == "fault" else syslog.WARNING, finding.message)

    def _keep_counts(self, kept: Mapping[str, Any]) -> None:
        scheduler = self._node.scheduler
        self._file.change(lambda state: state._replace(counts={**state.counts, scheduler: kept}))

    def _save(self, told: Told | None, checked: str | None = None) -> None:
        def edit(state: Availability) -> Availability:
            # A command that gave up waiting for its turn may have added a failed start.
            others = [s for s in state.failed_starts if not (self._is_mine(s) and s in self._seen)]
            starts = [*others, *(start for start in self._starts if start not in others)]
            entry = told or (self._told if any(map(self._is_mine, starts)) else None)
            entries = [*(t for t in state.told if not self._is_mine(t)), *filter(None, [entry])]
            return Availability(starts, entries, state.counts, checked or state.checked)

        try:
            self._file.change(edit)
        except (CgdevError, OSError) as error:
            syslog.complain(f"the node may not come back by itself: {error}")


def _comment(status: Status, reason: str | None, separator: str) -> str | None:
    """The comment with which to drain for `reason`, or to resume for None. None changes nothing.

    What stood in the comment before cgdev's reason is kept behind the separator, and put back.
    """
    is_ours = status.comment.startswith(OURS)
    own, _, others = status.comment.partition(separator) if is_ours else ("", "", status.comment)
    if reason is None:
        return others if is_ours else None
    if status.is_out and (not is_ours or own == reason):
        return None
    return separator.join(filter(None, (reason, others)))
