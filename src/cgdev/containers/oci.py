"""`cgdev oci`: carries a job's lease into a container's bundle."""

from __future__ import annotations

import copy
import os
import resource
from typing import Any

from cgdev._linux import lib
from cgdev.config import LEASE_SETTINGS, Config
from cgdev.containers import bundle, needs, spec
from cgdev.context import Context
from cgdev.errors import BadInputError, ConfigError, NodeFaultError
from cgdev.hardware.inventory import Inventory
from cgdev.model.devices import Device, grouped
from cgdev.plan import environment, policy
from cgdev.state.lease import Lease
from cgdev.system import processes

RUNTIMES = ("runc", "crun", "runsc")
UNLIMITED = (1 << 64) - 1


def edit(
    context: Context, job: str, directory: str, runtime: str, token: str | None = None
) -> None:
    """This takes no lock and changes no lease, so the job's own user can run it."""
    context.require_this_machine("edit a bundle")
    if runtime not in RUNTIMES:
        raise BadInputError(f"unknown runtime {runtime!r}; cgdev knows {', '.join(RUNTIMES)}")
    lease = context.ledger().live(job, token)
    context = copy.copy(context)
    context.config = _config_for(context, lease)
    inventory = context.brief_scan()
    if families := inventory.skipped & {device.family for device in lease.devices}:
        inventory = context.patient_scan(libraries=families, remember=False)
    edits = _edits(context, inventory, lease, runtime, directory)
    bundle.edit(directory, lambda document: spec.apply(document, edits))


def _config_for(context: Context, lease: Lease) -> Config:
    """The settings in the lease. The paths that a lease omits come from the last valid config."""
    own, latest = context.config_of(lease), context.last_valid_config()
    held = {device.family for device in lease.devices}

    def completed(key: str, table: Any, *omitted: str) -> Any:
        for current in getattr(latest, key):
            if current.name == table.name:
                return table._replace(**{name: getattr(current, name) for name in omitted})
        if f"{key}.{table.name}" in held:
            _ = context.config  # If the file is invalid, that is the error to report.
            raise ConfigError(f"job {lease.job} needs [{key}.{table.name}] in the config file")
        return table

    return latest._replace(**{name: getattr(own, name) for name in LEASE_SETTINGS})._replace(
        family=tuple(completed("family", table, "mounts", "libraries") for table in own.family),
        adapter=tuple(completed("adapter", table, "path", "profile") for table in own.adapter),
    )


def _held(context: Context, inventory: Inventory, lease: Lease) -> list[Device]:
    """The job's devices as they are now. Raises if one has changed since the grant."""
    now = {device.id: device for device in context.ledger().annotate(inventory.devices)}
    held = [*map(inventory.follow, lease.devices)]
    for leased in held:
        device = now.get(leased.id)
        if device is None or not device.working:
            reason = f"{device.state}: {device.reason}" if device else "gone"
            reason += f"; it was given {leased.uuid}" if leased.uuid else ""
            raise NodeFaultError(f"{leased.name} of job {lease.job} is {reason}")
        if device.nodes != leased.nodes:
            raise NodeFaultError(
                f"{leased.name} has other device files than job {lease.job} was given"
            )
    return [now[leased.id] for leased in held]


def _edits(
    context: Context, inventory: Inventory, lease: Lease, runtime: str, directory: str
) -> spec.Edits:
    root, held = inventory.machine, _held(context, inventory, lease)
    shared = [d for d in inventory.devices if lease.rdma and d.in_service and not d.exclusive]
    families = grouped(held + shared, lambda device: device.family)
    for family, (first, *_) in families.items():
        supported = inventory.providers[family].runtimes
        if runtime not in supported:
            raise BadInputError(
                f"{runtime} cannot run {first.name} ({first.model}): "
                f"the {family} devices work with {' and '.join(supported)}"
            )

    nodes = {p: n for d in held + shared for p, n in needs.own_files(inventory, d).items()}
    mounts, libraries = {}, []
    variables: dict[str, str] = {}
    for devices in families.values():
        files = needs.for_family(inventory, devices)
        nodes.update(files.nodes)
        mounts.update({path: root.path(source) for path, source in files.mounts.items()})
        libraries += files.libraries
        variables.update(files.variables)
    # The container's own rules confine it, in audit mode too, so number its devices as if enforced.
    config = context.config._replace(mode="enforce", policy="accelerators")
    env = environment.for_job(inventory, held, config, lease.rdma)
    allowed = policy.whitelist(inventory, held, config)
    names: dict[tuple[int, int | None], str]
    names = {(n.major, n.minor): d.name for d in inventory.devices for n in d.nodes}

    def foreign(major: int, minor: int | None) -> str | None:
        if major not in inventory.withheld or allowed.access("c", major, minor):
            return None
        return names.get((major, minor), f"the devices {major}:{'*' if minor is None else minor}")

    def foreign_at(source: str) -> str | None:
        number = lib.cgdev_char_device(os.fsencode(os.path.join(directory, source)))
        return None if number < 0 else foreign(os.major(number), os.minor(number))

    return spec.Edits(
        nodes=nodes,
        mounts=mounts,
        libraries=list(dict.fromkeys(libraries)),
        env=env._replace(forced={**variables, **env.forced}),
        memlock=_memlock() if lease.rdma else None,
        lease={
            "schema": 1,
            "job": lease.job,
            "user": lease.user,
            "devices": [{"name": d.name, "pci": d.pci, "uuid": d.uuid} for d in held],
        },
        foreign=foreign,
        foreign_at=foreign_at,
    )


def _memlock() -> int:
    """A runtime fails if it may not set a limit, so ask for no more than this process may set."""
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    return UNLIMITED if processes.may_lift_limits() or hard == resource.RLIM_INFINITY else hard
