"""cgdev guard"""

from __future__ import annotations

import argparse

from cgdev.cli import parser
from cgdev.jobs import guard


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("action", choices=("on", "off", "status"))
    command.epilog = "It stays on across reboots. The status is 1 if the kernel's guard is wrong."


def main(arguments: argparse.Namespace) -> int:
    context = parser.context(arguments)
    if arguments.action == "on":
        guard.turn_on(context)
    elif arguments.action == "off":
        guard.turn_off(context)
    status = guard.status(context)
    print(status)
    return 0 if status.is_right else 1
