"""cgdev run"""

from __future__ import annotations

import argparse
import os

from cgdev.cli import output, parser
from cgdev.jobs import run
from cgdev.system.files import read_bytes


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
        if arguments.user is not None:
            run.account(arguments.user)
        job = "run" if arguments.job is None else arguments.job
        output.print_grant(node.grant(job, dry_run=True, **request), planned=True)
        return 0
    _undo_locale_coercion()
    return node.run(words, job=arguments.job, **request)


def _undo_locale_coercion() -> None:
    """In the C locale Python sets LC_CTYPE for itself, and the job would inherit that."""
    try:
        original = read_bytes("/proc/self/environ")
    except OSError:
        return
    os.environ.pop("LC_CTYPE", None)
    for entry in original.split(b"\0"):
        if entry.startswith(b"LC_CTYPE="):
            os.environb[b"LC_CTYPE"] = entry.partition(b"=")[2]
