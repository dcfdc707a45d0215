"""cgdev oci"""

from __future__ import annotations

import argparse

from cgdev.cli import parser
from cgdev.containers.oci import RUNTIMES


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("job", metavar="JOB")
    command.add_argument("--bundle", metavar="DIR", required=True, help="holds the config.json")
    command.add_argument("--runtime", choices=RUNTIMES, default="runc", help="by default, runc")


def main(arguments: argparse.Namespace) -> int:
    parser.node(arguments).job(arguments.job).oci(arguments.bundle, runtime=arguments.runtime)
    return 0
