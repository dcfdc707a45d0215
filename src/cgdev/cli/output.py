"""Tables, JSON and shell text for standard output."""

from __future__ import annotations

import json
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from cgdev.errors import printable
from cgdev.model.devices import Device
from cgdev.state.lease import Lease

if TYPE_CHECKING:
    from cgdev.model.findings import Finding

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
    cells = [[printable(cell or "-") for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*cells)]
    for row in cells:
        pieces = []
        for title, cell, width in zip(header, row, widths):
            colour = STYLES.get(cell, "") if title in COLOURED else ""
            style = "bold" if row is cells[0] else colour
            pieces += [(cell, style), (" " * (width + 2 - _width(cell)), "")]
        _print(pieces[:-1])


def _width(text: str) -> int:
    """In a terminal's cells, of which a Chinese character takes two."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def report(findings: Sequence[Finding], as_json: bool) -> int:
    """Print the findings, and return the exit status."""
    if as_json:
        print_json(findings=[finding.as_json() for finding in findings])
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

    # Nothing is wrapped, and at the size that COLUMNS=0 gives, nothing would be printed.
    Console(width=80, height=25).print(Text.assemble(*pieces), soft_wrap=True)


def shell_lines(variables: Mapping[str, str | None]) -> list[str]:
    return [
        f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
        for name, value in variables.items()
    ]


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
