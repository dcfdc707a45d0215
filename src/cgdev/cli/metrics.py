"""cgdev metrics"""

from __future__ import annotations

import argparse

from cgdev.cli import parser
from cgdev.diagnose import metrics
from cgdev.schedulers import checks
from cgdev.system.files import write_output


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "file", metavar="FILE", nargs="?", help="replaced in one step; by default, standard output"
    )


def main(arguments: argparse.Namespace) -> int:
    text = metrics.render(parser.context(arguments, forgiving=True), checks.inspect)
    if arguments.file is None:
        print(text, end="")
    else:
        write_output(arguments.file, text.encode())
    return 0
