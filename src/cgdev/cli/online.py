"""cgdev online"""

from __future__ import annotations

import argparse

from cgdev.cli import output, parser


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("device", metavar="DEVICE")
    command.add_argument("--force", action="store_true", help="even though it is still faulty")


def main(arguments: argparse.Namespace) -> int:
    output.print_states(parser.node(arguments).online(arguments.device, force=arguments.force))
    return 0
