"""The config file as root last found it valid, in this boot.

Hooks fall back on this copy after a typo. While the file is unchanged, the copy also spares them
the TOML parser, whose import takes half as long as Python's start.
"""

from __future__ import annotations

from cgdev.config import Config, restore
from cgdev.system import cache
from cgdev.system.files import boot_id


def load(directory: str, config_file: str) -> tuple[bytes, Config] | None:
    stored = cache.load(_path(directory, config_file), [boot_id(), config_file])
    try:
        return bytes.fromhex(stored["content"]), restore(stored["settings"])
    except (TypeError, LookupError, AttributeError, ValueError):
        return None


def save(directory: str, config_file: str, content: bytes, config: Config) -> None:
    stored = {"content": content.hex(), "settings": config.settings()}
    # Only root may read the copy, as the site may have made its config unreadable to users.
    cache.save(_path(directory, config_file), [boot_id(), config_file], stored, 0o600)


def _path(directory: str, config_file: str) -> str:
    """Each config file has its own copy, so that a trial with --config spares the hooks' copy."""
    return f"{directory}/last-config{config_file.replace('/', '-')[-60:]}.json"
