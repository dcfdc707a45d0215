"""cgdev reset"""

from __future__ import annotations

import argparse
import os

from cgdev.cli import output, parser
from cgdev.errors import NodeFaultError, printable
from cgdev.health import monitor
from cgdev.schedulers import drain

CLEAR_LINE = "\r\x1b[K"


def add_arguments(command: argparse.ArgumentParser) -> None:
    which = command.add_mutually_exclusive_group(required=True)
    which.add_argument("device", metavar="DEVICE", nargs="?", help="reset it and its group now")
    which.add_argument(
        "--auto",
        action="store_true",
        help="one pass: take faulty devices out of service, put healthy ones back, and reset "
        "those that are due if [reset] auto is true",
    )
    command.add_argument("--dry-run", action="store_true", help="show the plan and change nothing")
    command.add_argument("--json", action="store_true", help="print JSON")


def main(arguments: argparse.Namespace) -> int:
    context = parser.context(arguments)
    if arguments.auto:
        findings = monitor.automatic(context, arguments.dry_run, drain.tell, _show)
    else:
        findings = monitor.by_hand(context, arguments.device, arguments.dry_run, _show)
    _show("")
    return NodeFaultError.status * output.report(findings, arguments.json)


def _show(text: str) -> None:
    try:
        if os.isatty(2):
            os.write(2, (CLEAR_LINE + printable(text)).encode())
    except OSError:
        pass  # The terminal has gone, and the reset goes on.
