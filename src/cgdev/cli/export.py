"""cgdev export"""

from __future__ import annotations

import argparse

from cgdev.cli import parser
from cgdev.containers import cdi
from cgdev.errors import BadInputError
from cgdev.schedulers.slurm.export import gres_conf


def add_arguments(command: argparse.ArgumentParser) -> None:
    formats = "cdi: specs for container runtimes; gres: lines for Slurm's gres.conf"
    command.add_argument("format", choices=("cdi", "gres"), help=formats)
    command.add_argument("--output", metavar="DIR", help="for cdi: write a file for each family")


def main(arguments: argparse.Namespace) -> int:
    if arguments.format == "cdi":
        specs = parser.node(arguments).cdi(arguments.output)
        if arguments.output is None:
            print(*map(cdi.text, specs), sep="", end="")
    elif arguments.output is None:
        print(gres_conf(parser.context(arguments).scan(thorough=True)), end="")
    else:
        raise BadInputError("--output is for cdi; the gres lines are printed")
    return 0
