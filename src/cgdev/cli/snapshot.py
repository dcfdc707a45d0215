"""cgdev snapshot"""

from __future__ import annotations

import argparse

from cgdev.cli import parser


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", help="the archive to write, such as node.tar.gz")
    command.epilog = "cgdev --sysroot FILE list replays it, on any machine."


def main(arguments: argparse.Namespace) -> int:
    parser.node(arguments).snapshot(arguments.file)
    return 0
