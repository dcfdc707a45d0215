"""cgdev health"""

from __future__ import annotations

import argparse

from cgdev.cli import output, parser
from cgdev.model.devices import Device, Health


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print JSON")
    command.epilog = "It only reads. cgdev reset --auto acts on what it shows."


def main(arguments: argparse.Namespace) -> int:
    devices = parser.node(arguments).health()
    if arguments.json:
        output.print_json(devices=[{**d.as_json(), **health.as_json()} for d, health in devices])
        return 0
    rows = [(d.name, d.state, h.level, ",".join(h.codes), _detail(d, h)) for d, h in devices]
    output.print_table(("NAME", "STATE", "LEVEL", "CODES", "DETAIL"), rows)
    return 0


def _detail(device: Device, health: Health) -> str:
    """A mark's reason often quotes the health that led to it."""
    marked = "" if device.in_service else device.reason or ""
    now = health.message or ""
    return "; ".join(filter(None, ("" if now in marked else now, marked)))
