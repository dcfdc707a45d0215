"""cgdev join"""

from __future__ import annotations

import argparse

from cgdev.cli import parser
from cgdev.jobs import confine


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("job", metavar="JOB")
    command.add_argument("--pid", type=int, required=True, help="the process to move")


def main(arguments: argparse.Namespace) -> int:
    confine.join(parser.context(arguments), arguments.job, arguments.pid)
    return 0
