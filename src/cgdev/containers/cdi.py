"""`cgdev export cdi`: one Container Device Interface spec for each family."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from cgdev.containers import needs
from cgdev.context import Context
from cgdev.errors import BadInputError, CgdevError, NodeFaultError, failing_as, warn
from cgdev.hardware.inventory import Inventory
from cgdev.model.devices import Device, DeviceNode, grouped
from cgdev.system.files import make_directory, write_output

# Under a vendor's own name the specs would clash with those of the vendor's tools.
VENDOR = "cgdev.local"
# A runtime refuses a version that it does not know, so use the lowest that has the needed fields.
PLAIN, WITH_HOST_PATHS = "0.3.0", "0.5.0"


def specs(context: Context) -> dict[str, dict[str, Any] | None]:
    """The specs by file name. If a family fails, its spec is None and the others are still made."""
    context.require_this_machine("export CDI specs")
    inventory = context.patient_scan(libraries=True)
    found: dict[str, dict[str, Any] | None] = {}
    offered = [device for device in inventory.devices if device.working and device.is_for_jobs]
    for family, devices in grouped(offered, lambda device: device.family).items():
        try:
            found[f"cgdev-{family}.json"] = _spec(inventory, devices)
        except CgdevError as error:
            warn(f"no spec for the {family} devices: {error}")
            found[f"cgdev-{family}.json"] = None
    if found and not any(found.values()):
        raise NodeFaultError("no family's spec could be made")
    return found


def _spec(inventory: Inventory, devices: list[Device]) -> dict[str, Any]:
    root, provider = inventory.machine, inventory.providers[devices[0].family]
    usable = {}
    for device in devices:
        try:
            usable[device.name] = needs.own_files(inventory, device)
        except NodeFaultError as error:
            warn(f"leaving out {device.name}: {error}")
    if not usable:
        raise NodeFaultError("none of them has its device files")
    files = needs.for_family(inventory, [device for device in devices if device.name in usable])

    def entry(node: DeviceNode, path: str) -> dict[str, str]:
        # Give no major or minor: a driver's reload can change them, and the runtime looks them up.
        source = root.path(node.path)
        return {"path": path} if source == path else {"path": path, "hostPath": source}

    own = {name: [entry(n, path) for path, n in nodes.items()] for name, nodes in usable.items()}
    shared = [entry(node, path) for path, node in files.nodes.items()]
    mounts = [
        {"hostPath": root.path(source), "containerPath": path, "options": needs.MOUNT_OPTIONS}
        for path, source in files.mounts.items()
    ]
    moved = any("hostPath" in node for nodes in (shared, *own.values()) for node in nodes)
    env = [f"{name}={value}" for name, value in provider.cdi_variables.items()]
    edits = {"deviceNodes": shared, "mounts": mounts, "env": env}
    return {
        "cdiVersion": WITH_HOST_PATHS if moved else PLAIN,
        "kind": f"{VENDOR}/{provider.prefix}",
        "devices": [{"name": n, "containerEdits": {"deviceNodes": own[n]}} for n in own],
        "containerEdits": {key: value for key, value in edits.items() if value},
    }


def text(spec: dict[str, Any]) -> str:
    return json.dumps(spec, indent=2) + "\n"


def write(found: dict[str, dict[str, Any] | None], directory: str) -> None:
    """Also remove cgdev's stale specs, whose device names may belong to other cards by now."""
    with failing_as("cannot write the specs", BadInputError, with_path=True):
        make_directory(os.path.abspath(directory))
        for name, spec in found.items():
            path = Path(directory, name)
            if spec and path.exists() and not _is_ours(path):
                raise BadInputError(f"{path} is not a spec of cgdev's; move it away")
        for path in Path(directory).glob("cgdev-*.json"):
            if not found.get(path.name) and _is_ours(path):
                path.unlink()
    for name, spec in found.items():
        if spec:
            write_output(os.path.join(directory, name), text(spec).encode())


def _is_ours(path: Path) -> bool:
    return path.is_file() and f'"kind": "{VENDOR}/'.encode() in path.read_bytes()
