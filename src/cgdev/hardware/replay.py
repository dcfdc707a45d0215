"""Replays a snapshot: an archive of what discovery read on some machine, or that archive unpacked.

Unpacking needs no root, so device files are empty files, and their numbers are in the manifest.
"""

from __future__ import annotations

import json
import os
import shutil
import tarfile
import tempfile
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from cgdev import config
from cgdev.config import schema
from cgdev.errors import BadInputError, ConfigError, NodeFaultError, cause
from cgdev.hardware import topology
from cgdev.hardware.inventory import Inventory
from cgdev.hardware.sysroot import MANIFEST, Sysroot
from cgdev.model.devices import DeviceNode, load_device

FORMAT = 1
MOST_FILES, MOST_BYTES = 500_000, 256 << 20
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RecursionError, ConfigError)


class Snapshot:
    def __init__(self, source: str) -> None:
        try:
            self._directory = source if os.path.isdir(source) else self._unpack(source)
            manifest = json.loads(Path(self._directory, MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise ValueError("a newer cgdev wrote it")
            self.config = schema.from_table(manifest["config"])
            self._recorded = [load_device(card) for card in manifest["cards"]]
            self._nodes = {p: DeviceNode(p, *map(int, n)) for p, n in manifest["nodes"].items()}
            self._answers = dict(manifest["answers"])
            # What `cgdev list` showed on the machine where the snapshot was taken.
            self.devices: list[dict[str, Any]] = manifest["devices"]
        except (OSError, EOFError, zlib.error, tarfile.TarError, *DAMAGE) as error:
            reason = str(error) if isinstance(error, ValueError) else cause(error)
            raise BadInputError(
                f"cannot use {source!r} as a sysroot: it is neither a directory with sys/ in it "
                f"nor a sound snapshot ({reason.splitlines()[0].rstrip(':')})"
            ) from None

    def _unpack(self, archive: str) -> str:
        top = os.path.realpath(tempfile.mkdtemp(prefix="cgdev-snapshot-"))
        weakref.finalize(self, shutil.rmtree, top, ignore_errors=True)
        links, size = {}, 0
        with tarfile.open(archive) as members:
            for count, member in enumerate(members):
                size += member.size
                if count > MOST_FILES or size > MOST_BYTES:
                    raise ValueError(f"it has over {MOST_FILES:,} files or {MOST_BYTES >> 20} MiB")
                name = PurePosixPath(member.name)
                if name.is_absolute() or ".." in name.parts:
                    raise ValueError(f"{member.name!r} is outside it")
                path = Path(top, name)
                (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
                if member.issym():
                    links[path] = member.linkname
                elif member.isfile() and (content := members.extractfile(member)):
                    path.write_bytes(content.read())
        # Make the links last, so that no file is written through a link.
        for path, target in links.items():
            path.symlink_to(target)
        for path in links:
            if not Path(os.path.realpath(path)).is_relative_to(top):
                raise ValueError(f"the link {str(path.relative_to(top))!r} leads out of it")
        return top

    def scan(self, settings: config.Config, thorough: bool | set[str]) -> Inventory:
        root = _Replay(self._directory, self._nodes, self._answers)
        return Inventory(root, topology.read(root), settings, self._recorded, thorough=thorough)


class _Replay(Sysroot):
    def __init__(self, top: str, nodes: dict[str, DeviceNode], answers: dict[str, Any]) -> None:
        super().__init__(top)
        self._nodes, self._answers = nodes, answers

    def node(self, path: str) -> DeviceNode | None:
        return self._nodes.get(path)

    def can_ask(self, library: str, is_here: bool) -> bool:
        return library in self._answers

    def ask(self, library: str, question: Callable[[], Any], seconds: float | None) -> Any:
        succeeded, answer = self._answers.get(library, (False, f"{library} was not asked there"))
        if not succeeded:
            raise NodeFaultError(answer)
        return answer

    def ask_each(self, library: str, *_: Any, **__: Any) -> dict[str, Any]:
        return dict(self.ask(library, dict, None))
