"""cgdev release"""

from __future__ import annotations

import argparse

from cgdev import node
from cgdev.cli import parser


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("job", metavar="JOB")


def main(arguments: argparse.Namespace) -> int:
    node.release(parser.site(arguments), arguments.job)
    return 0
