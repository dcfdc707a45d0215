"""What the five common options select: the hardware, the configuration and the state."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Union

from cgdev import config
from cgdev.config import Config
from cgdev.errors import BadInputError, CgdevError, ConfigError, NeedsRootError, warn
from cgdev.hardware.sysroot import MANIFEST, Sysroot
from cgdev.model.devices import Device
from cgdev.state import marks, store
from cgdev.state.cards import CardRecord
from cgdev.state.leases import Ledger
from cgdev.system import cache, serial

if TYPE_CHECKING:
    from cgdev.hardware.inventory import Inventory, Thorough
    from cgdev.hardware.replay import Snapshot

PathArgument = Union[str, os.PathLike[str], None]

OPTIONS = {
    "sysroot": ("DIR", "read the hardware's sys/, proc/ and dev/ below DIR, or a snapshot"),
    "topology": ("FILE", "read an hwloc XML file: list and plan only"),
    "config": ("FILE", "in place of /etc/cgdev/cgdev.toml"),
    "state_dir": ("DIR", "in place of /run/cgdev and /var/lib/cgdev"),
    "cgroup_parent": ("DIR", "make job cgroups below DIR, on cgroup v1 or v2"),
}


class Context:
    def __init__(
        self,
        *,
        sysroot: PathArgument = None,
        topology: PathArgument = None,
        config: PathArgument = None,
        state_dir: PathArgument = None,
        cgroup_parent: PathArgument = None,
    ) -> None:
        self.sysroot = _absolute("sysroot", sysroot)
        self.topology = _absolute("topology", topology)
        self.config_file = _absolute("config", config)
        self.state_dir = _absolute("state-dir", state_dir)
        self.cgroup_parent = _absolute("cgroup-parent", cgroup_parent)
        if self.sysroot and self.topology:
            raise BadInputError("give a sysroot or a topology, not both")
        self._snapshot: Snapshot | None = None
        if self.sysroot and any(map(os.path.isfile, (self.sysroot, f"{self.sysroot}/{MANIFEST}"))):
            from cgdev.hardware import replay

            self._snapshot = replay.Snapshot(self.sysroot)
        # Such a machine has none of this one's jobs.
        self.is_elsewhere = bool(self.topology or self._snapshot)
        self.run_directory = self.state_dir or store.RUN_DIRECTORY
        self.lib_directory = self.state_dir or store.LIB_DIRECTORY
        self.pin_directory = f"{self.state_dir}/bpf" if self.state_dir else "/sys/fs/bpf"
        self.guard_file = f"{self.lib_directory}/guard.json"
        self._config: Config | None = None
        self._uncached: object = None

    @property
    def config(self) -> Config:
        """Read at first use, so that a typing error in the file stops no release."""
        if self._config is None:
            captured = None if self.config_file or not self._snapshot else self._snapshot.config
            self._config = captured or self._read_config()
        return self._config

    def _read_config(self) -> Config:
        """Importing the TOML reader takes most of a Python's start, so its answer is cached."""
        content = config.read(self.config_file)
        if not content:
            return Config()
        # Another release's checks may differ, and a process can outlive the files of its own.
        checks = os.stat(f"{os.path.dirname(config.__file__)}/schema.py")
        key = [content.hex(), checks.st_ctime_ns]
        if kept := cache.load(f"{self.run_directory}/config.json", key):
            try:
                return config.restore(kept)
            except (TypeError, LookupError, AttributeError):
                pass  # A cache must stop no job. The next scan replaces it.
        from cgdev.config import schema

        try:
            parsed = schema.parse(content)
        except ConfigError as error:
            raise ConfigError(f"{self.config_file or config.DEFAULT_PATH}: {error}") from None
        self._uncached = key
        return parsed

    def ledger(self) -> Ledger:
        if self.is_elsewhere:
            return Ledger(None)
        return Ledger(self.run_directory, self.lib_directory if self.record() else None)

    def save_marks(self, new: marks.Marks) -> None:
        """The caller holds the lock."""
        if self.record() is None:
            raise BadInputError("a sysroot's devices can be marked only with --state-dir")
        marks.save(self.lib_directory, new)

    def lock(self) -> store.Lock:
        return store.Lock(self.run_directory)

    def guard_is_on(self) -> bool:
        return os.path.exists(self.guard_file)

    def insist_on_this_machine(self, action: str) -> None:
        if self.is_elsewhere:
            source = "a topology file" if self.topology else "a snapshot"
            raise BadInputError(f"cannot {action} with {source}, which only lists and plans")

    def insist_on_control(self, action: str) -> None:
        self.insist_on_this_machine(action)
        if os.geteuid() != 0:
            raise NeedsRootError(f"only root can {action}")

    def recorded(self) -> list[Device]:
        """The cards as root last saw them. Unlike a scan, this cannot hang on a driver."""
        record = self.record()
        return record.load() if record else []

    def record(self) -> CardRecord | None:
        # Another machine's cards must not enter this one's record, to be missing ever after.
        if self.sysroot not in (None, "/") and not self.state_dir:
            return None
        return CardRecord(self.lib_directory, self.run_directory)

    def scan(self, *, thorough: Thorough = False, remember: bool = True) -> Inventory:
        """Look at the hardware. With `remember`, root records it; do not hold the lock then."""
        from cgdev.hardware import topology
        from cgdev.hardware.inventory import Inventory

        if self.topology:
            return Inventory(None, topology.read(self.topology), self.config, [])
        if self._snapshot:
            return self._snapshot.scan(self.config, thorough)
        root = Sysroot(self.sysroot)
        record = self.record()
        if record is None:
            return Inventory(root, topology.read(root), self.config, [], thorough=thorough)

        remember = remember and os.geteuid() == 0
        recorded = record.load()
        functions = topology.read(root, f"{self.run_directory}/pci.json", refill=remember)
        inventory = Inventory(root, functions, self.config, recorded, thorough=thorough)
        if remember and self._uncached:
            # The site may have closed its file to users.
            cache.save(
                f"{self.run_directory}/config.json", self._uncached, serial.dump(self.config), 0o600
            )
            self._uncached = None
        if remember and inventory.record != recorded:
            try:
                with self.lock():
                    inventory.name(record.load())
                    record.save(inventory.record)
            except CgdevError as error:
                warn(f"the names of the devices are not recorded: {error}")
        return inventory


def _absolute(option: str, path: PathArgument) -> str | None:
    if path is None:
        return None
    # An unset shell variable must not turn into "this machine" or "this directory".
    if not os.fspath(path) or "\0" in os.fspath(path):
        raise BadInputError(f"the {option} option is {os.fspath(path)!r}, which is no path")
    return os.path.abspath(path)
