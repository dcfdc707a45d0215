"""The variables that cgdev sets for a job, and which of them the job's own values override."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

ADAPTERS, TRANSPORTS = "UCX_NET_DEVICES", "UCX_TLS"


class Environment(NamedTuple):
    # These come from the lease or the config, and replace the job's own values. None unsets.
    forced: dict[str, str | None]
    # These are set only if the job has no value of its own.
    defaults: dict[str, str]
    # The adapters that the default UCX_TLS cannot drive.
    other_adapters: Sequence[str] = ()

    def changes(self, own: Mapping[str, str]) -> dict[str, str | None]:
        """What to set and unset in a job whose environment is `own`."""
        changes = {**{name: own.get(name, v) for name, v in self.defaults.items()}, **self.forced}
        chosen = [port.partition(":")[0] for port in (changes.get(ADAPTERS) or "").split(",")]
        if TRANSPORTS not in {**own, **self.forced} and set(chosen) & set(self.other_adapters):
            changes.pop(TRANSPORTS, None)
        return changes

    def applied_to(self, own: Mapping[str, str]) -> dict[str, str]:
        merged = {**own, **self.changes(own)}
        return {name: value for name, value in merged.items() if value is not None}

    def for_adapters(self, adapters: str) -> Environment:
        """The environment of a process whose own UCX_NET_DEVICES is `adapters`, or "" if unset."""
        wanted = self.changes({ADAPTERS: adapters} if adapters else {})
        return self._replace(defaults={k: v for k, v in self.defaults.items() if k in wanted})

    def without(self, names: Container[str]) -> Environment:
        return self._replace(forced={k: v for k, v in self.forced.items() if k not in names})

    def as_lines(self) -> list[str]:
        """As the hooks read them: +NAME=VALUE sets if unset, =NAME=VALUE sets, -NAME unsets."""
        return [
            *(f"+{name}={value}" for name, value in self.defaults.items()),
            *(f"-{name}" if v is None else f"={name}={v}" for name, v in self.forced.items()),
        ]


NO_CHANGES = Environment({}, {})
