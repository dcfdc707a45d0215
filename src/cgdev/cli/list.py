"""cgdev list"""

from __future__ import annotations

import argparse

from cgdev.cli import output, parser


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("--all", action="store_true", help="add every other PCI function")
    command.add_argument("--json", action="store_true", help="print JSON")


def main(arguments: argparse.Namespace) -> int:
    devices = parser.node(arguments).devices(all=arguments.all)
    if arguments.json:
        output.print_json(devices=[device.as_json() for device in devices])
    else:
        output.print_devices(devices)
    return 0
