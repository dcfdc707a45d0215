"""Takes the node offline after a prologue that any like job would fail, and brings it back.

Torque requeues such a job, and sends it straight back to the same node.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from cgdev.cgroups import mounts
from cgdev.context import Context
from cgdev.errors import BusyError, CgdevError, NodeFaultError
from cgdev.jobs import release
from cgdev.model.devices import countable
from cgdev.model.findings import Finding
from cgdev.schedulers import client, outages, pbsnodes
from cgdev.schedulers import drain as drains
from cgdev.schedulers.torque import NAME, mom, probe, slots
from cgdev.schedulers.torque.assignment import Assignment
from cgdev.system import syslog


def after_failure(
    context: Context,
    job: str,
    error: CgdevError,
    mom_priv: str,
    given: Assignment,
    may_substitute: bool,
) -> None:
    """It raises nothing: whatever fails here, the job is still requeued."""
    facts = {
        "mom_priv": mom_priv,
        "gpus": given.gpus,
        "mics": given.mics,
        "may_substitute": may_substitute,
    }
    reason, node = outages.reason_for(job, error), given.node or client.host_name()
    with suppress(CgdevError):
        node = given.node or drains.node_name(context)
    try:
        _rehearse(context, node, facts, {})
        return  # The cause is the job's own, or has passed.
    except CgdevError:
        pass
    try:
        outages.Outages(context, NAME).add(node, reason, facts)
        if pbsnodes.drain_torque(node, reason):
            syslog.log(syslog.WARNING, f"took the node {node} offline: {error}")
    except (CgdevError, OSError) as trouble:
        syslog.log(syslog.ERROR, f"cannot take the node {node} offline: {trouble}")


def resume(context: Context) -> list[Finding]:
    return outages.Outages(context, NAME).resume(
        lambda node, note: _rehearse(context, node, note["facts"], note["env"]),
        lambda node, note: pbsnodes.drain_torque(node, None, note["reasons"], note["env"]),
    )


def _rehearse(context: Context, node: str, facts: dict[str, Any], env: dict[str, str]) -> None:
    """Raise an error if the server could send a like job, and the prologue would requeue it."""
    settings = mom.settings(facts["mom_priv"])
    mom.require_unprivileged_starter(facts["mom_priv"], settings)
    probe.require_service(context.run_directory, settings)
    inventory, ledger = context.scan(), release.current_ledger(context)
    devices = ledger.annotate(inventory.devices)
    known = slots.cards(inventory, devices)
    held = slots.held(ledger, inventory.config, facts["mom_priv"], context.now())
    if not inventory.is_bare():
        mounts.for_jobs(context.cgroup_parent)

    def count(name: str) -> int | None:
        return pbsnodes.torque_count(node, name, env)

    npus = [device for device in countable(devices) if device.kind == "npu"]
    working = sum(npu.in_service for npu in npus)
    if npus and working < facts["mics"] and working < (count("mics") or 0):
        raise NodeFaultError("Torque counts more NPUs than are in service")
    if not facts["may_substitute"]:
        slots.bind(facts["gpus"], known, held, may_substitute=False)
        return
    free = sum(map(slots.is_free, slots.good(known).values()))
    if free >= len(facts["gpus"]):
        return
    offered = known.keys() if (gpus := count("gpus")) is None else set(range(gpus))
    # The failed job's own slots are free at the server, whatever a lease here says.
    if free < len(offered - (held.keys() - facts["gpus"])):
        raise BusyError("Torque has more slots free than there are cards")
