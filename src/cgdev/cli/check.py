"""cgdev check"""

from __future__ import annotations

import argparse

from cgdev.cli import output, parser


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("--repair", action="store_true", help="restore filters and reap, first")
    command.add_argument("--accept", action="store_true", help="record a planned hardware change")
    command.add_argument("--json", action="store_true", help="print JSON")
    command.epilog = "The status is 1 if there is a fault. Warnings alone give 0."


def main(arguments: argparse.Namespace) -> int:
    findings = parser.node(arguments).check(repair=arguments.repair, accept=arguments.accept)
    return output.report(findings, arguments.json)
