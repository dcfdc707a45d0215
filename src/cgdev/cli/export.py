"""cgdev export"""

from __future__ import annotations

import argparse

from cgdev.cli import parser
from cgdev.schedulers.slurm.export import gres_conf

FORMATS = {"gres": gres_conf}


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("format", choices=FORMATS, help="gres: lines for Slurm's gres.conf")


def main(arguments: argparse.Namespace) -> int:
    print(FORMATS[arguments.format](parser.site(arguments).scan(thorough=True)), end="")
    return 0
