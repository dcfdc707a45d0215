"""One line of what `check`, `explain` or `reset` has to say."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Literal

from cgdev.errors import printable


@dataclass(unsafe_hash=True)  # A public type, so not a named tuple: see cgdev.public.
class Finding:
    severity: Literal["fault", "warning", "ok"]
    # A fixed word for the kind of finding, such as "filter-removed".
    cause: str
    message: str
    remedy: str | None = None
    job: str | None = None
    device: str | None = None

    def __str__(self) -> str:
        return printable(f"{self.severity}: {'; '.join(filter(None, (self.message, self.remedy)))}")

    def as_json(self) -> dict[str, str | None]:
        return asdict(self)


def fault(cause: str, message: str, remedy: str | None, **about: str | None) -> Finding:
    return Finding("fault", cause, message, remedy, **about)


def warning(cause: str, message: str, remedy: str, **about: str | None) -> Finding:
    return Finding("warning", cause, message, remedy, **about)


def ok(cause: str, message: str, **about: str | None) -> Finding:
    return Finding("ok", cause, message, None, **about)
