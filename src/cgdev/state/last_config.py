"""The config file as root last found it valid, in this boot. Hooks use it after a typo."""

from __future__ import annotations

import os

from cgdev.system import cache
from cgdev.system.files import boot_id


def load(directory: str, config_file: str) -> bytes | None:
    text = cache.load(_path(directory, config_file), [boot_id(), config_file])
    return os.fsencode(text) if isinstance(text, str) else None


def save(directory: str, config_file: str, content: bytes) -> None:
    if load(directory, config_file) != content:
        # The site may have closed its file to users.
        key = [boot_id(), config_file]
        cache.save(_path(directory, config_file), key, os.fsdecode(content), 0o600)


def _path(directory: str, config_file: str) -> str:
    """One for each file, so that a trial with --config leaves the hooks' own alone."""
    return f"{directory}/last-config{config_file.replace('/', '-')[-60:]}.json"
