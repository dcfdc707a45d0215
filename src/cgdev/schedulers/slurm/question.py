"""What a step writes down for its tasks to ask `tasks.answer`, and the way to tell the plugin."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from cgdev.model.devices import Device, load_device
from cgdev.state.lease import Lease
from cgdev.system import serial

# What a device's variables depend on, beyond what the state files keep of it.
ALSO_KEPT = ("exclusive", "partition", "card_uuid", "bridges", "socket", "role")


def dump_device(device: Device) -> dict[str, Any]:
    return {**serial.dump(device), **{name: getattr(device, name) for name in ALSO_KEPT}}


def facts(lease: Lease, notes: Mapping[str, Any], is_narrowed: bool, rdma: bool) -> dict[str, Any]:
    """It goes into a command line, so it has only what the variables depend on."""
    # A repair may have given the lease's devices other numbers since.
    now = {device.identity: serial.dump(device.nodes) for device in lease.devices}
    devices = [
        # Slurm denies a task a device's main files, and leaves the others open.
        {**kept, "nodes": now.get(load_device(kept).identity, kept["nodes"])[: kept["main"]]}
        for kept in notes["devices"]
        if rdma or kept["exclusive"]
    ]
    needless = ("allow",) if rdma else ("allow", "rdma_env")
    settings = notes.get("config") or lease.settings or {}
    return {
        "devices": devices,
        "indexes": notes["indexes"] if is_narrowed else {},
        "config": {name: value for name, value in settings.items() if name not in needless},
        "rdma": rdma,
        "spared": notes["spared"],
        "slices": notes["slices"],
    }


def lines(lease: Lease, asked: dict[str, Any]) -> list[str]:
    prefix = (lease.sysroot or "").rstrip("/")
    paths = [f"?{prefix}{node['path']}" for device in asked["devices"] for node in device["nodes"]]
    return [f"!{json.dumps(asked)}", *paths]


def reply(answer: list[str]) -> None:
    """In the form that slurm_hooks/cgdev.c describes. Nothing may be printed after it."""
    sys.stdout.buffer.write(os.fsencode("\0".join(["", *answer, ""])))
