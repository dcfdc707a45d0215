"""The config file as root last found it valid, in this boot.

Hooks use it after a typo. And while the file is unchanged it spares them the TOML parser, whose
import takes half as long as Python's start.
"""

from __future__ import annotations

from cgdev.config import Config, restore
from cgdev.system import cache
from cgdev.system.files import boot_id


def load(directory: str, config_file: str) -> tuple[bytes, Config] | None:
    kept = cache.load(_path(directory, config_file), [boot_id(), config_file])
    try:
        return bytes.fromhex(kept["content"]), restore(kept["settings"])
    except (TypeError, LookupError, AttributeError, ValueError):
        return None


def save(directory: str, config_file: str, content: bytes, config: Config) -> None:
    kept = {"content": content.hex(), "settings": config.settings()}
    # The site may have closed its file to users.
    cache.save(_path(directory, config_file), [boot_id(), config_file], kept, 0o600)


def _path(directory: str, config_file: str) -> str:
    """One for each file, so that a trial with --config leaves the hooks' own alone."""
    return f"{directory}/last-config{config_file.replace('/', '-')[-60:]}.json"
