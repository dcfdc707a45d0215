"""The argument parser, and the arguments that several commands share."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Container, Sequence
from typing import Any, NoReturn

import cgdev
from cgdev.context import OPTIONS, Context
from cgdev.errors import printable

COMMANDS = {
    "list": "show the accelerators and RDMA adapters",
    "run": "grant devices, run a command confined to them, release them",
    "grant": "lease devices to a job and set up its cgroup",
    "join": "move a process into a job",
    "env": "print a job's variables, for a shell to eval",
    "release": "end what is left of a job and free its devices",
    "jobs": "show the jobs that have a lease",
    "prepare": "at boot: have driver nodes created, and record the inventory",
    "check": "hold the kernel, the processes and the hardware against the leases",
    "explain": "say why a job or a process can or cannot use a device",
    "topo": "show the links between the devices, and their PCI tree",
    "metrics": "write owners, states and faults for Prometheus",
    "snapshot": "save what discovery reads, to replay it elsewhere",
    "guard": "refuse accelerators to users who have no lease, in or out of jobs",
    "health": "show each device's fault level and codes",
    "offline": "take a device out of service",
    "online": "put a device back into service",
    "reset": "reset a device, or make one pass over all of them",
    "oci": "give a container's bundle the devices of a job",
    "export": "write the inventory in another program's format",
    "setup": "print, install or remove a scheduler's hooks",
    "hook": "what the hook scripts call",
    "demo": "confine two jobs on a built-in sample node",
}
STATUSES = (
    "Exit status: 0 done; 1 a fault was found; 2 usage; 65 bad input, or a request that this node "
    "can never meet; 69 the node is at fault; 75 busy, try again; 77 needs root; 78 bad "
    "configuration."
)


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a later release adds an option.
        super().__init__(allow_abbrev=False, **settings)
        group = self.add_argument_group("options of every command")
        for name, (value, summary) in OPTIONS.items():
            flag = f"--{name.replace('_', '-')}"
            group.add_argument(flag, metavar=value, help=summary, default=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}\nSee '{self.prog} --help'.\n")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    # A command's module imports its subsystem, so only those that may be meant are loaded.
    return build([name for name in COMMANDS if name in argv]).parse_args(argv)


def build(loaded: Container[str] = COMMANDS) -> Parser:
    """The man page and the shell completion are made from this too."""
    parser = Parser(prog="cgdev", description=cgdev.__doc__, epilog=STATUSES)
    parser.add_argument("--version", action="version", version=f"cgdev {cgdev.__version__}")
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in loaded:
            module = importlib.import_module(f"cgdev.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(module=module)
    return parser


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The common options that were given, as keywords for a Node or a Context."""
    return {name: value for name, value in vars(arguments).items() if name in OPTIONS}


def node(arguments: argparse.Namespace) -> cgdev.Node:
    return cgdev.Node(**options(arguments))


def context(arguments: argparse.Namespace, forgiving: bool = False) -> Context:
    """It reads the config file only if need be. A `forgiving` one can go by the last valid one."""
    return Context(**options(arguments), on_fallback=(lambda _: None) if forgiving else None)


def add_request(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the request (none means no accelerator)")
    for name, what in (("gpus", "GPUs"), ("npus", "NPUs"), ("nics", "RDMA adapters")):
        group.add_argument(f"--{name}", type=int, default=0, metavar="N", help=f"any N {what}")
    group.add_argument("--model", metavar="TEXT", help="count only models whose name has TEXT")
    group.add_argument("--rdma", action="store_true", help="ready the job for host RDMA")
    group.add_argument(
        "--device",
        action="append",
        default=[],
        metavar="D",
        help="a name, UUID, node path or PCI address; repeat it, or separate with commas",
    )
    parser.add_argument("--dry-run", action="store_true", help="show the plan and change nothing")


def request(arguments: argparse.Namespace) -> dict[str, Any]:
    """The request, as keywords for Node.grant and Node.run."""
    names = ("gpus", "npus", "nics", "model", "rdma", "user")
    return {"devices": arguments.device, **{name: getattr(arguments, name) for name in names}}
