"""A node in one line. The line is the same on identical nodes, so that `clush -b` folds them."""

from __future__ import annotations

import json
import zlib
from collections import Counter
from typing import Any, NamedTuple

from cgdev.config import Config
from cgdev.diagnose import hardware
from cgdev.hardware.inventory import Inventory
from cgdev.model.devices import Device, counted

UNORDERED = ("allow", "exclude", "service_users")


class Summary(NamedTuple):
    # The number of working cards of each kind.
    counts: dict[str, int]
    mode: str
    policy: str
    config: str
    # Each with `model`, `count`, `driver` and `version`.
    models: list[dict[str, Any]]

    def __str__(self) -> str:
        counts = ", ".join(counted(count, kind) for kind, count in self.counts.items())
        config = settings(self.mode, self.policy, self.config)
        models = []
        for each in self.models:
            driver = " ".join(filter(None, (each["driver"], each["version"])))
            models.append(f"{each['count']} x {each['model']}" + (f" ({driver})" if driver else ""))
        return "; ".join(filter(None, (counts or "no accelerators", config, ", ".join(models))))


def of(inventory: Inventory) -> Summary:
    config = inventory.config
    found = Counter(
        (device.kind, device.model, *_driver(inventory, device))
        for device in inventory.devices
        if device.working and device.is_for_jobs
    )
    models = [
        {"model": model, "count": count, "driver": driver, "version": version}
        for (_, model, driver, version), count in sorted(found.items(), key=str)
    ]
    return Summary(hardware.cards(inventory), config.mode, config.policy, digest(config), models)


def _driver(inventory: Inventory, device: Device) -> tuple[str | None, str | None]:
    try:
        return inventory.providers[device.family].driver_of(inventory.machine, device)
    except OSError:
        return None, None  # The summary must not make the check fail.


def settings(mode: str, policy: str, config: str) -> str:
    return f"mode {mode}, policy {policy}, config {config}"


def digest(config: Config) -> str:
    """A checksum of the settings, which neither a comment nor the order of the keys changes."""
    unordered: dict[str, Any] = {key: tuple(sorted(getattr(config, key))) for key in UNORDERED}
    values = config._replace(reset_node_name=None, **unordered).settings()
    return f"{zlib.crc32(json.dumps(values, sort_keys=True).encode()):08x}"
