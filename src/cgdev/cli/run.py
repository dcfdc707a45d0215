"""cgdev run"""

from __future__ import annotations

import argparse

from cgdev.cli import output, parser


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s [REQUEST] [--job ID] [--user NAME] [--dry-run] -- COMMAND..."
    parser.add_request(command)
    command.add_argument("--job", metavar="ID", help="the job's id; by default one is made up")
    command.add_argument("--user", metavar="NAME", help="run the command as this user")
    command.add_argument("command", nargs=argparse.REMAINDER, help="the command and its arguments")
    command.set_defaults(usage_error=command.error)


def main(arguments: argparse.Namespace) -> int:
    words = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not (words or arguments.dry_run):
        arguments.usage_error("give the command to run, after --")
    node, request = parser.node(arguments), parser.request(arguments)
    if arguments.dry_run:
        job = "run" if arguments.job is None else arguments.job
        output.print_grant(node.grant(job, dry_run=True, **request), planned=True)
        return 0
    return node.run(words, job=arguments.job, **request)
