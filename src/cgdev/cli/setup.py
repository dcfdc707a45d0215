"""The commands that set a node up: setup, prepare and guard."""

import argparse
import os

from cgdev.cli import parser
from cgdev.errors import BadInputError
from cgdev.jobs import guard
from cgdev.schedulers import installation, interface


def add_commands(add: parser.Add) -> None:
    command = add("setup", _setup)
    command.add_argument("scheduler", choices=tuple(interface.SCHEDULERS))
    action = command.add_mutually_exclusive_group()
    action.add_argument(
        "--install", metavar="DIR", help="write the hooks (for Torque, to mom_priv)"
    )
    action.add_argument("--remove", metavar="DIR", help="remove the hooks that were written there")
    command.epilog = "The options of every command, where given, are written into the hooks."

    command = add("prepare", _prepare)
    command.epilog = "cgdev-prepare.service runs this before the scheduler's daemon starts."

    command = add("guard", _guard)
    command.add_argument("action", choices=("on", "off", "status"))
    command.epilog = "It stays on across reboots. The status is 1 if the kernel's guard is wrong."


def _setup(arguments: argparse.Namespace) -> None:
    if arguments.remove is None:
        parser.node(arguments)  # A wrong option or config file would fail every job.
    elif parser.context(arguments).guard_is_on():
        raise BadInputError(
            "with no hooks no job gets a lease, and the guard would deny them all; "
            "run cgdev guard off first"
        )
    given = arguments.remove if arguments.install is None else arguments.install
    directory = given and os.path.abspath(given)
    command = installation.cgdev_command(parser.options(arguments))
    plan = interface.load(arguments.scheduler, "setup").plan(command, directory)
    if arguments.remove is not None:
        for path in installation.remove(plan, directory):
            print(f"removed {path}")
        return
    if arguments.install is not None:
        for path in installation.install(plan, directory):
            print(f"wrote {path}")
        # A trial with a state directory of its own must not change the node's units.
        if plan.needs_timer and "state_dir" not in parser.options(arguments):
            installation.start_timer()
    else:
        for file in plan.files:
            print(f"===== {file.name} (mode {file.mode:04o})\n{file.text}")
    print(f"\n{plan.instructions.strip()}")


def _prepare(arguments: argparse.Namespace) -> None:
    parser.node(arguments).prepare()


def _guard(arguments: argparse.Namespace) -> int:
    context = parser.context(arguments)
    if arguments.action == "on":
        guard.turn_on(context)
    elif arguments.action == "off":
        guard.turn_off(context)
    status = guard.status(context)
    print(status)
    return 0 if status.is_right else 1
