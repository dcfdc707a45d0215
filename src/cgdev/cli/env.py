"""cgdev env"""

from __future__ import annotations

import argparse
import os

from cgdev import node
from cgdev.cli import output, parser


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("job", metavar="JOB")


def main(arguments: argparse.Namespace) -> int:
    lease = node.live_lease(parser.site(arguments).ledger(), arguments.job)
    print(*output.shell_lines(lease.env.changes(os.environ)), sep="\n")
    return 0
