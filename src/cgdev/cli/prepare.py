"""cgdev prepare"""

from __future__ import annotations

import argparse

from cgdev.cli import parser


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.epilog = "cgdev-prepare.service runs this before the scheduler's daemon starts."


def main(arguments: argparse.Namespace) -> int:
    parser.node(arguments).prepare()
    return 0
