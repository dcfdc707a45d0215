"""cgdev release"""

from __future__ import annotations

import argparse

from cgdev.cli import parser
from cgdev.jobs import release


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("job", metavar="JOB")


def main(arguments: argparse.Namespace) -> int:
    release.release(parser.context(arguments), arguments.job)
    return 0
