"""cgdev check"""

from __future__ import annotations

import argparse

from cgdev.cli import output, parser
from cgdev.config import InvalidConfigError
from cgdev.diagnose import repair
from cgdev.model.findings import fault
from cgdev.schedulers import checks


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("--repair", action="store_true", help="restore filters and reap, first")
    command.add_argument("--accept", action="store_true", help="record a planned hardware change")
    command.add_argument("--json", action="store_true", help="print JSON")
    command.epilog = "The status is 1 if there is a fault. Warnings alone give 0."


def main(arguments: argparse.Namespace) -> int:
    # What is accepted outlasts the boot, so it must not follow an earlier config.
    context = parser.context(arguments, forgiving=not arguments.accept)
    try:
        _ = context.config
    except InvalidConfigError as error:
        if arguments.accept:
            raise
        remedy = "correct it; until then no job can start"
        return output.report([fault("config", str(error), remedy)], arguments.json)
    findings = repair.run(context, checks.inspect, arguments.repair, arguments.accept)
    return output.report(findings, arguments.json)
