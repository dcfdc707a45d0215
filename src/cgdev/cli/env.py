"""cgdev env"""

from __future__ import annotations

import argparse

from cgdev.cli import output, parser
from cgdev.jobs import shell_env


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("job", metavar="JOB", nargs="?", help="by default, the caller's only job")


def main(arguments: argparse.Namespace) -> int:
    print(
        *output.shell_lines(shell_env.variables(parser.context(arguments), arguments.job)), sep="\n"
    )
    return 0
