"""Settings that are valid, but that would fail or have no effect. It looks at no hardware."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

from cgdev.config import Config
from cgdev.diagnose import summary
from cgdev.errors import CgdevError, ConfigError
from cgdev.hardware.providers import registry
from cgdev.hardware.providers.base import Provider
from cgdev.model.findings import Finding, ok, warning
from cgdev.model.whitelist import Rule
from cgdev.system import accounts, programs


def alone(config: Config) -> list[Finding]:
    """For a file that is yet to be pushed. No node is at stake, so each finding is a fault."""
    faults = [replace(finding, severity="fault") for finding in check(config)]
    settings = f"mode {config.mode}, policy {config.policy}, config {summary.digest(config)}"
    return faults or [ok("config", settings)]


def check(config: Config) -> Iterator[Finding]:
    providers = registry.for_config(config)
    hooks = (*config.reset_pre_hooks, *config.reset_custom_hooks, *config.reset_after_hooks)
    trials: list[Callable[[], object]] = [
        partial(programs.trusted, hook) for hook in dict.fromkeys(hooks)
    ]
    trials += [partial(_require_program, path) for path in filter(None, [config.torque_qstat])]
    trials += [trial for provider in providers for trial in provider.config_trials()]
    for trial in trials:
        try:
            trial()
        except CgdevError as error:
            yield warning("config", str(error), "correct the path, or install the file")
    for user in config.service_users:
        if not user.isdecimal() and accounts.uid_of(user) is None:
            message = f"service_users has {user!r}, who has no account here"
            yield warning("config", message, "correct the name, or give the uid")
    for entry in config.allow:
        if any(_covers(entry, provider) for provider in providers):
            message = f"allow has {entry!r}, but only a lease opens an accelerator"
            yield warning("config", message, "remove it, or name only the other files")
    if config.reset_node_name and not config.reset_drain:
        yield warning("config", "reset.node_name has no effect", "set reset.drain, or remove it")


def _require_program(path: str) -> None:
    if not (os.path.isfile(path) and os.access(path, os.X_OK)):
        raise ConfigError(f"{path} is not an executable file")


def _covers(entry: str, provider: Provider) -> bool:
    for name, numbers in provider.leased_files.items():
        if entry.startswith("/"):
            if any(fnmatchcase(name.replace("{index}", str(number)), entry) for number in numbers):
                return True
            continue
        rule = Rule.parse(entry)
        is_on_major = (
            rule.type == "c" and (rule.first,) == (rule.last,) == provider.fixed_majors[:1]
        )
        if is_on_major and (rule.minor is None or rule.minor in numbers):
            return True
    return False
