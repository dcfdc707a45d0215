"""cgdev explain"""

from __future__ import annotations

import argparse

from cgdev.cli import output, parser
from cgdev.errors import BadInputError
from cgdev.plan.placement import UnknownNameError


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("job", metavar="JOB", nargs="?", help="by default, the calling process")
    command.add_argument("device", metavar="DEVICE", nargs="?", help="a device, or a path in /dev")
    command.add_argument("--pid", type=int, help="a process, in place of JOB")
    command.add_argument("--json", action="store_true", help="print JSON")
    command.epilog = "Inside a job it needs no argument and no root. The status is 1 for a fault."


def main(arguments: argparse.Namespace) -> int:
    node, job, device = parser.node(arguments), arguments.job, arguments.device
    if job is not None and device is None:
        if arguments.pid is not None:
            job, device = None, job
        else:
            try:
                node.job(job)
            except BadInputError as no_such_job:
                try:
                    return output.report(node.explain(device=job), arguments.json)
                except UnknownNameError:
                    raise no_such_job from None
    return output.report(node.explain(job, pid=arguments.pid, device=device), arguments.json)
