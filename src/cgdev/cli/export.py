"""The commands that write for other programs: export and oci."""

import argparse

from cgdev.cli import parser
from cgdev.containers import cdi, oci
from cgdev.errors import BadInputError
from cgdev.schedulers.slurm.export import gres_conf


def add_commands(add: parser.Add) -> None:
    command = add("export", _export)
    formats = "cdi: specs for container runtimes; gres: lines for Slurm's gres.conf"
    command.add_argument("format", choices=("cdi", "gres"), help=formats)
    command.add_argument("--output", metavar="DIR", help="for cdi: write a file for each family")

    command = add("oci", _oci)
    command.add_argument("job", metavar="JOB")
    command.add_argument("--bundle", metavar="DIR", required=True, help="holds the config.json")
    command.add_argument("--runtime", choices=oci.RUNTIMES, default="runc", help="by default, runc")


def _export(arguments: argparse.Namespace) -> None:
    if arguments.format == "cdi":
        specs = parser.node(arguments).cdi(arguments.output)
        if arguments.output is None:
            print(*map(cdi.text, specs), sep="", end="")
    elif arguments.output is None:
        print(gres_conf(parser.context(arguments)), end="")
    else:
        raise BadInputError("--output is for cdi; the gres lines are printed")


def _oci(arguments: argparse.Namespace) -> None:
    oci.edit(parser.context(arguments), arguments.job, arguments.bundle, arguments.runtime)
