"""The node as Torque's server has it: its state, its note and its count of GPUs."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

from cgdev.cgroups import mounts
from cgdev.errors import BusyError, NodeFaultError
from cgdev.jobs import release
from cgdev.model.devices import Device, countable
from cgdev.schedulers import interface
from cgdev.schedulers.client import field
from cgdev.schedulers.interface import CountPlan, Counts, Status
from cgdev.schedulers.torque import NAME, mom, probe, slots


class Node(interface.Node):
    scheduler = NAME

    def show(self) -> dict[str, Status]:
        shown = self.run("pbsnodes", self.name)
        is_offline = "offline" in field(shown, r"state = (\S+)").split(",")
        return {self.name: Status(is_offline, field(shown, "note = (.*)"))}

    def drain(self, comments: Mapping[str, str]) -> None:
        self._set_offline(True, comments[self.name])

    def undrain(self, comments: Mapping[str, str]) -> None:
        self._set_offline(False, comments[self.name])

    def _set_offline(self, is_offline: bool, note: str) -> None:
        self.run("pbsnodes", "-o" if is_offline else "-c", "-N", note, self.name)
        # pbsnodes exits with 0 even where the server has refused.
        if self.show()[self.name].is_out != is_offline:
            raise NodeFaultError("the server refused; is root on this node one of its operators?")

    def count(self, kind: str) -> int | None:
        """The node's slots. None where pbs_mom reports its own GPUs, which overrides any count."""
        shown = self.run("pbsnodes", self.name)
        if kind == "gpus" and field(shown, "gpu_status = (.*)"):
            return None
        return int(field(shown, rf"{kind} = (\d+)") or 0)

    def plan_counts(self, cards: Mapping[Device, str], kept: Mapping[str, Any]) -> CountPlan | None:
        """`kept` has the site's own count, and the lower ones that cgdev may have set."""
        inventory = self.context.scan()
        known = slots.cards(inventory, self.context.with_marks(inventory.devices))
        numbered = {gpu.card_id for card in known.values() for gpu in card}
        out = {card.card_id: card.name for card in cards if card.card_id in numbered}
        now = self.count("gpus") if out or kept.get("lowered") else None
        if not now:
            return None
        sites = kept["sites"] if now in kept.get("lowered", ()) else now
        good = sum(card[0].card_id not in out for card in slots.good(known).values())
        # Torque takes no count of 0, so the last card's fault drains the node.
        target = min(sites, max(good, 1)) if out else sites
        return CountPlan(
            counts={self.name: {"gpus": target}} if target != now else {},
            withheld=set(out.values()) if good else set(),
            meanwhile={"sites": sites, "lowered": sorted({now, target} - {sites})},
            afterwards={"sites": sites, "lowered": sorted({target} - {sites})},
        )

    def set_counts(self, counts: Counts) -> None:
        try:
            self.run("qmgr", "-c", f"set node {self.name} gpus = {counts[self.name]['gpus']}")
        except NodeFaultError as error:
            problem = "cannot change the count of GPUs; is root on this node an operator?"
            raise NodeFaultError(f"{problem} {error}") from None

    def check_startable(self, facts: Mapping[str, Any], withheld: Container[str] = ()) -> None:
        """It raises only if the server could send a like job, and the prologue would requeue it."""
        context, mom_priv = self.context, facts["mom_priv"]
        settings = mom.settings(mom_priv)
        mom.require_unprivileged_starter(mom_priv, settings)
        probe.require_service(context.run_directory, settings)
        inventory, ledger = context.scan(), release.current_ledger(context)
        devices = ledger.annotate(inventory.devices)
        known = slots.cards(inventory, devices)
        held = slots.held(ledger, inventory.config, mom_priv, context.now())
        if not inventory.is_bare():
            mounts.for_jobs(context.cgroup_parent)

        npus = [device for device in countable(devices) if device.kind == "npu"]
        working = sum(npu.in_service for npu in npus)
        if npus and working < facts["mics"] and working < (self.count("mics") or 0):
            raise NodeFaultError("Torque counts more NPUs than are in service")
        if not facts["may_substitute"]:
            slots.bind(facts["gpus"], known, held, may_substitute=False)
            return
        free = sum(map(slots.is_free, slots.good(known).values()))
        if free >= len(facts["gpus"]):
            return
        offered = known.keys() if (gpus := self.count("gpus")) is None else set(range(gpus))
        # The failed job's own slots are free at the server, whatever a lease here says.
        if free < len(offered - (held.keys() - facts["gpus"])):
            raise BusyError("Torque has more slots free than there are cards")
