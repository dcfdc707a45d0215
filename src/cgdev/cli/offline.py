"""cgdev offline"""

from __future__ import annotations

import argparse

from cgdev.cli import output, parser


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("device", metavar="DEVICE")
    command.add_argument("--reason", metavar="TEXT", required=True, help="shown by cgdev list")
    command.epilog = "A job that has the device keeps it. The mark stays across reboots."


def main(arguments: argparse.Namespace) -> int:
    output.print_states(parser.node(arguments).offline(arguments.device, reason=arguments.reason))
    return 0
