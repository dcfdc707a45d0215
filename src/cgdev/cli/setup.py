"""cgdev setup"""

from __future__ import annotations

import argparse
import os

from cgdev.cli import parser
from cgdev.errors import BadInputError
from cgdev.schedulers import installation, interface


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("scheduler", choices=interface.SCHEDULERS)
    action = command.add_mutually_exclusive_group()
    action.add_argument(
        "--install", metavar="DIR", help="write the hooks (for Torque, to mom_priv)"
    )
    action.add_argument("--remove", metavar="DIR", help="remove the hooks that were written there")
    command.epilog = "The options of every command, where given, are written into the hooks."


def main(arguments: argparse.Namespace) -> int:
    if arguments.remove is None:
        parser.node(arguments)  # A wrong option or config file would fail every job.
    elif parser.context(arguments).guard_is_on():
        raise BadInputError(
            "with no hooks no job gets a lease, and the guard would refuse them all; "
            "run cgdev guard off first"
        )
    given = arguments.remove if arguments.install is None else arguments.install
    directory = given and os.path.abspath(given)
    scheduler = interface.load(arguments.scheduler)
    plan = scheduler.installation(installation.cgdev_command(parser.options(arguments)), directory)
    if arguments.remove is not None:
        for path in installation.remove(plan, directory):
            print(f"removed {path}")
        return 0
    if arguments.install is not None:
        for path in installation.install(plan, directory):
            print(f"wrote {path}")
    else:
        for file in plan.files:
            print(f"===== {file.name} (mode {file.mode:04o})\n{file.text}")
    print(f"\n{plan.instructions.strip()}")
    return 0
