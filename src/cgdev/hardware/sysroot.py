"""Every read of the hardware's sys/, proc/ and dev/, on this machine or below a directory.

A file that is absent reads as None or as empty. Any other failure raises OSError.
"""

from __future__ import annotations

import glob
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cgdev.errors import BadInputError
from cgdev.model.devices import DeviceNode
from cgdev.model.whitelist import Rule
from cgdev.system import forked
from cgdev.system.files import read_text

ABSENT = (FileNotFoundError, NotADirectoryError)
# The file that makes a directory a snapshot.
MANIFEST = "cgdev-snapshot.json"


class Sysroot:
    """One look at the hardware. Make a new one for each scan, as it remembers two listings."""

    def __init__(self, directory: str | None = None) -> None:
        self.prefix = os.path.abspath(directory or "/").rstrip("/")
        if directory is not None and not (directory and os.path.isdir(self.path("/sys"))):
            raise BadInputError(f"cannot use {directory!r} as a sysroot: it has no sys directory")
        self._drivers: list[tuple[int, str]] | None = None
        self._dev: list[str] | None = None

    def path(self, path: str) -> str:
        return self.prefix + path

    def ask(self, library: str, question: Callable[[], Any], seconds: float | None) -> Any:
        """What only a vendor's code can tell. It goes through here so that a snapshot has it."""
        return forked.call(library, question, seconds)

    def can_ask(self, library: str, is_here: bool) -> bool:
        """A snapshot has the answers of its own machine's libraries, and asks none here."""
        return is_here

    def exists(self, path: str) -> bool:
        return os.path.exists(self.prefix + path)

    def text(self, path: str) -> str | None:
        try:
            return read_text(self.prefix + path).strip()
        except ABSENT:
            return None

    def fields(self, path: str, separator: str | None = ":") -> dict[str, str]:
        """Read a file with one key and its value on each line."""
        pairs = (line.split(separator, 1) for line in (self.text(path) or "").splitlines())
        return {pair[0].strip(): pair[1].strip() for pair in pairs if len(pair) == 2}

    def names(self, directory: str) -> list[str]:
        """List a directory, with node10 after node9."""
        try:
            return sorted(os.listdir(self.prefix + directory), key=lambda name: (len(name), name))
        except ABSENT:
            return []

    def numbered(self, directory: str, stem: str = "") -> list[int]:
        """The N of each entry that is called `stem` plus a number."""
        if directory == "/dev" and self._dev is None:
            self._dev = self.names("/dev")
        names = self._dev or [] if directory == "/dev" else self.names(directory)
        tails = (name[len(stem) :] for name in names if name.startswith(stem))
        return [int(tail) for tail in tails if tail.isdecimal()]

    def glob(self, pattern: str) -> list[str]:
        if not any(wildcard in pattern for wildcard in "*?["):
            return [pattern] if self.exists(pattern) else []
        found = glob.glob(glob.escape(self.prefix) + pattern)
        return sorted((path[len(self.prefix) :] for path in found), key=lambda p: (len(p), p))

    def link(self, path: str) -> str | None:
        try:
            return os.readlink(self.prefix + path)
        except ABSENT:
            return None

    def driver(self, directory: str) -> str | None:
        """The name of the driver that is bound to the device at this sysfs directory."""
        target = self.link(f"{directory}/driver")
        return target and os.path.basename(target)

    def majors(self, *drivers: str) -> list[int]:
        """The character majors now registered under these names, which a reload can change."""
        if self._drivers is None:
            section = (self.text("/proc/devices") or "").partition("Block devices:")[0]
            rows = (line.split(None, 1) for line in section.splitlines())
            self._drivers = [(int(r[0]), r[1]) for r in rows if len(r) == 2 and r[0].isdecimal()]
        return [major for major, name in self._drivers if name in drivers]

    def node(self, path: str) -> DeviceNode | None:
        """The character device that is at this path now."""
        try:
            status = os.stat(self.prefix + path)
        except ABSENT:
            return None
        if not stat.S_ISCHR(status.st_mode):
            return None
        return DeviceNode(path, os.major(status.st_rdev), os.minor(status.st_rdev))

    def nodes(self, *patterns: str) -> list[DeviceNode]:
        found = (self.node(path) for pattern in patterns for path in self.glob(pattern))
        return [node for node in found if node]

    def rules(self, pattern: str) -> list[Rule]:
        """A rule for each character or block device that matches."""
        rules = []
        for path in self.glob(pattern):
            with suppress(OSError):
                status = os.stat(self.path(path))
                major, minor = os.major(status.st_rdev), os.minor(status.st_rdev)
                if kind := {stat.S_IFCHR: "c", stat.S_IFBLK: "b"}.get(stat.S_IFMT(status.st_mode)):
                    rules.append(Rule(kind, major, major, minor))
        return rules

    def class_file(self, directory: str, dev_directory: str | None = None) -> DeviceNode | None:
        """The file of a sysfs class device. Its minor need not be the number in its name.

        Without `dev_directory`, the kernel is asked where the file is.
        """
        numbers = self.text(f"{directory}/dev")
        if not numbers:
            return None
        major, minor = numbers.split(":")
        name = os.path.basename(directory)
        if dev_directory is None:
            name = self.fields(f"{directory}/uevent", "=").get("DEVNAME", name)
        return DeviceNode(f"{dev_directory or '/dev'}/{name}", int(major), int(minor))

    def class_files(
        self, directory: str, dev_directory: str | None, *stems: str
    ) -> list[DeviceNode]:
        """The files of the class devices in a directory whose names are a stem plus a number."""
        names = [name for name in self.names(directory) if name.rstrip("0123456789") in stems]
        found = (self.class_file(f"{directory}/{name}", dev_directory) for name in names)
        return [node for node in found if node]
