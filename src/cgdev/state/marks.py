"""Which devices are out of service, and their reset budgets, in a file that outlasts the boot."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from cgdev.model.devices import Device
from cgdev.state import store
from cgdev.system.processes import Process


class Fault(NamedTuple):
    """What a pass found, and keeps until the card is healthy again."""

    level: str
    reason: str
    # Since when its reset group has been idle without a break.
    idle_since: float | None = None
    # Why no pass will try to reset it.
    operator: str | None = None
    # After a reset that failed, good health alone is not enough.
    awaits_boot: bool = False


class Budget(NamedTuple):
    tokens: int
    refilled: float


class Reset(NamedTuple):
    """The process that resets a group. It leads a session, which holds all that it starts."""

    worker: Process
    boot: str


class Marks(NamedTuple):
    """Each table is by a card's id. Only an administrator's mark can be on a partition."""

    # The administrator's reason.
    offline: Mapping[str, str] = {}
    faults: Mapping[str, Fault] = {}
    resets: Mapping[str, Reset] = {}
    budgets: Mapping[str, Budget] = {}
    # The codes in spite of which an administrator has put a card back.
    waived: Mapping[str, list[str]] = {}

    def applied_to(self, device: Device) -> Device:
        card = device.card_id
        if card in self.resets and device.working:
            return device.replace(state="resetting", reason="its reset has not finished")
        reasons = [self.offline[i] for i in dict.fromkeys((card, device.id)) if i in self.offline]
        if fault := self.faults.get(card):
            operator = f"; it needs an operator: {fault.operator}" if fault.operator else ""
            reasons.append(f"{fault.level}: {fault.reason}{operator}")
        if reasons and device.working:
            return device.replace(state="offline", reason="; ".join(reasons))
        return device


def load(directory: str | None) -> Marks:
    remedy = "no device is handed out until you move it away, and set those offline that should be"
    return (directory and store.load(f"{directory}/marks.json", _parse, remedy)) or Marks()


def _parse(document: dict[str, Any]) -> Marks:
    resets = document["resets"].items()
    return Marks(
        offline={identity: str(reason) for identity, reason in document["offline"].items()},
        faults={identity: Fault(**kept) for identity, kept in document["faults"].items()},
        resets={identity: Reset(Process(**r["worker"]), r["boot"]) for identity, r in resets},
        budgets={identity: Budget(**kept) for identity, kept in document["budgets"].items()},
        waived=dict(document["waived"]),
    )


def save(directory: str, marks: Marks) -> None:
    """The caller holds the lock."""
    store.save(f"{directory}/marks.json", marks._asdict(), sync=True)
