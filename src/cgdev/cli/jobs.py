"""cgdev jobs"""

from __future__ import annotations

import argparse

from cgdev.cli import output, parser


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print JSON")


def main(arguments: argparse.Namespace) -> int:
    jobs = [job.as_json() for job in parser.node(arguments).jobs()]
    if arguments.json:
        output.print_json(jobs=jobs)
        return 0
    rows = [
        (j["job"], j["user"], j["state"], ",".join(d["name"] for d in j["devices"]), j["cgroup"])
        for j in jobs
    ]
    output.print_table(("JOB", "USER", "STATE", "DEVICES", "CGROUP"), rows)
    return 0
