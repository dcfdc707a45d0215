"""cgdev grant"""

from __future__ import annotations

import argparse

from cgdev.cli import output, parser


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("job", metavar="JOB")
    parser.add_request(command)
    command.add_argument("--user", metavar="NAME", help="the job's owner")
    command.add_argument(
        "--pid", type=int, help="move this process into the job, which ends when it and its kin do"
    )
    command.add_argument("--json", action="store_true", help="print JSON")


def main(arguments: argparse.Namespace) -> int:
    job = parser.node(arguments).grant(
        arguments.job, pid=arguments.pid, dry_run=arguments.dry_run, **parser.request(arguments)
    )
    if arguments.json:
        output.print_json(**job.as_json())
    else:
        output.print_grant(job, planned=arguments.dry_run)
    return 0
