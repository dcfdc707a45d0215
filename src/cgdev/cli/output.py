"""Tables, findings and JSON for standard output."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from cgdev.errors import printable
from cgdev.state.lease import Lease

if TYPE_CHECKING:
    from cgdev.model.findings import Finding
    from cgdev.public import Device

SCHEMA = 1
COLOURED = ("STATE", "LEVEL")
STYLES = {
    **dict.fromkeys(("free", "ok", "healthy"), "green"),
    **dict.fromkeys(("leased", "active"), "cyan"),
    **dict.fromkeys(("busy", "ending", "offline", "resetting", "warning"), "yellow"),
    **dict.fromkeys(("missing", "unusable", "fault", "isolated", "pre-isolated"), "red"),
}


def print_json(**content: object) -> None:
    print(json.dumps({"schema": SCHEMA, **content}, indent=2))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str | None]]) -> None:
    """Borderless, as lsblk's, and never cut. An empty cell is a dash, so that awk can count."""
    *columns, last = ([printable(cell or "-") for cell in each] for each in zip(header, *rows))
    lines = list(zip(*map(_padded, columns), last))
    if not sys.stdout.isatty():
        print("\n".join(map("".join, lines)))
        return
    for line in lines:
        pieces = []
        for title, cell in zip(header, line):
            text = cell.rstrip()
            colour = STYLES.get(text, "") if title in COLOURED else ""
            pieces += [(text, "bold" if line is lines[0] else colour), (cell[len(text) :], "")]
        _print(pieces)


def _padded(column: list[str]) -> list[str]:
    """Pad a column to one width in terminal cells. A Chinese character takes two cells."""
    widths = list(map(len, column))
    if not all(map(str.isascii, column)):
        from rich.cells import cell_len

        widths = list(map(cell_len, column))
    full = max(widths) + 2
    return [cell + " " * (full - width) for cell, width in zip(column, widths)]


def device_names(job: Mapping[str, Any]) -> str:
    return ",".join([device["name"] for device in job["devices"]])


def local_time(stamp: str) -> str:
    """Convert one of the history's UTC times to local time."""
    return _local_minute(stamp[:16]) + stamp[16:19]


@functools.lru_cache(maxsize=4096)
def _local_minute(minute: str) -> str:
    return datetime.fromisoformat(f"{minute}+00:00").astimezone().isoformat()[:16]


def report(findings: Sequence[Finding], as_json: bool, **more_json: object) -> int:
    """Print the findings, and return the exit status."""
    if as_json:
        print_json(findings=[finding.as_json() for finding in findings], **more_json)
    else:
        for finding in findings:
            severity, colon, rest = str(finding).partition(":")
            _print([(severity, STYLES[severity]), (colon + rest, "")])
    return int(any(finding.severity == "fault" for finding in findings))


def _print(pieces: list[tuple[str, str]]) -> None:
    """One line of texts with their styles. The texts are never read as markup."""
    if not sys.stdout.isatty():
        print("".join(text for text, _ in pieces))
        return
    from rich.console import Console
    from rich.text import Text

    # The size is fixed because rich prints nothing under COLUMNS=0. No line is wrapped.
    Console(width=80, height=25).print(Text.assemble(*pieces), soft_wrap=True)


def print_states(devices: Sequence[Device]) -> None:
    for device in devices:
        jobs = f"; job {' and '.join(device.jobs)} keeps it"
        tail = jobs if device.jobs and device.state != "leased" else ""
        print(printable(f"{device.name} is {device.state}{tail}"))


def print_grant(lease: Lease, planned: bool) -> None:
    names = ", ".join(device.name for device in lease.devices) or "no accelerator"
    print(printable(f"job {lease.job} {'would get' if planned else 'has'} {names}"))
    for device in lease.devices:
        nodes = " ".join(node.path for node in device.nodes)
        print(printable(f"  {device.name}  {device.pci or '-'}  {device.model}  {nodes}".rstrip()))
    for name, value in lease.env.changes(os.environ).items():
        if value is not None:
            print(printable(f"  {name}={value}"))
    if lease.cgroups:
        print(printable(f"  cgroup {lease.cgroups[0].path}"))
