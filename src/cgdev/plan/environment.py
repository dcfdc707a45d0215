"""A job's variables, in the numbering that the job itself sees. It does no I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Union

from cgdev.config import Config
from cgdev.hardware.inventory import Inventory
from cgdev.hardware.providers.base import Provider
from cgdev.model import fabric
from cgdev.model.devices import Device
from cgdev.model.variables import ADAPTERS, TRANSPORTS, Environment
from cgdev.plan import placement


class Visible(NamedTuple):
    """The part of an inventory that one process can open, each family in its vendor's order."""

    providers: dict[str, Provider]
    devices: list[Device]

    @classmethod
    def of(cls, inventory: Inventory, ids: set[str]) -> Visible:
        ordered = [d for family in inventory.providers for d in inventory.working(family)]
        return cls(inventory.providers, [device for device in ordered if device.id in ids])

    def working(self, family: str) -> list[Device]:
        return [device for device in self.devices if device.family == family]


View = Union[Inventory, Visible]


def for_job(inventory: View, held: Sequence[Device], config: Config, rdma: bool) -> Environment:
    """`config` must have the job's own mode, which decides how its devices are numbered."""
    selection = device_selection(inventory, held, confined=not config.audit)
    leased = [device for device in held if device.kind == "rdma"]
    if not (rdma or leased):
        return Environment(selection, {})
    defaults = _rdma_defaults(inventory, held, leased, rdma)
    return Environment({**config.rdma_env, **selection}, defaults, other_adapters(inventory))


def other_adapters(inventory: View) -> list[str]:
    return [
        device.details["interface"]
        for device in inventory.devices
        if device.details.get("verbs")
        and not inventory.providers[device.family].ucx_transports(device)
    ]


def indexes(inventory: View, held: Sequence[Device], confined: bool) -> dict[str, int]:
    """Each held accelerator's index among the devices of its family that the job can see."""
    ids = {device.id for device in held if device.kind != "rdma"}
    found = {}
    for family in {device.family for device in held}:
        seen = [d.id for d in inventory.working(family) if d.id in ids or not confined]
        found.update({identity: index for index, identity in enumerate(seen) if identity in ids})
    return found


def device_selection(
    inventory: View, held: Sequence[Device], confined: bool
) -> dict[str, str | None]:
    ids = {device.id for device in held}
    unheld: dict[str, str | None] = {}
    selecting: dict[str, str | None] = {}
    for family, provider in inventory.providers.items():
        working = inventory.working(family)
        mine = [device for device in working if device.id in ids]
        variables = provider.variables(mine, mine if confined else working)
        # Runtimes read each other's variables. A family that the job holds overrides a family that
        # it does not hold. Otherwise the first value wins.
        target = selecting if mine else unheld
        target.update({name: v for name, v in variables.items() if target.get(name) is None})
    variables = {**unheld, **selecting}
    for family in {device.family for device in held}:
        mine = [device for device in held if device.family == family]
        variables.update(inventory.providers[family].extra_variables(variables, mine))
    return dict(sorted(variables.items()))


def adapters_of(inventory: View, held: Sequence[Device]) -> list[Device]:
    """The RDMA adapters that the job has leased, or else the adapters that all jobs share."""
    shared = (
        d for d in inventory.devices if d.kind == "rdma" and d.is_for_jobs and not d.exclusive
    )
    return [device for device in held if device.kind == "rdma"] or list(shared)


def _rdma_defaults(
    inventory: View, held: Sequence[Device], leased: list[Device], switched_on: bool
) -> dict[str, str]:
    # Use the inventory's devices, because a lease does not store their places in the PCI tree.
    ids = {device.id for device in held}
    accelerators = [d for d in inventory.devices if d.id in ids and d.kind != "rdma"]
    verbs = [device for device in adapters_of(inventory, leased) if device.details.get("verbs")]
    best = fabric.best_ports(verbs)
    if leased:
        adapters = [adapter for adapter in verbs if adapter.id in best] or verbs
    else:
        adapters = placement.nearest([a for a in verbs if a.id in best and a.working], accelerators)
    if not adapters:
        return {}
    ports = ",".join(
        f"{adapter.details['interface']}:{port}"
        for adapter in adapters
        for port in best.get(adapter.id, [1])
    )
    defaults = {ADAPTERS: ports}
    if leased:
        # Without the "=", mlx5_1 would match mlx5_10 too.
        defaults["NCCL_IB_HCA"] = f"={ports}"

    def transports(devices: Sequence[Device]) -> list[tuple[str, ...]]:
        return [inventory.providers[device.family].ucx_transports(device) for device in devices]

    if switched_on and all(transports(adapters)):
        gpu = [name for names in transports(accelerators) for name in names]
        # Without sm, two processes of one node would talk through the adapter.
        names = [*transports(adapters)[0], "sm", "self", *gpu]
        defaults[TRANSPORTS] = ",".join(dict.fromkeys(names))
    return defaults
