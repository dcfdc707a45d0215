"""cgdev demo"""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cgdev
from cgdev.cli import output, parser
from cgdev.cli.list import USUAL, print_devices
from cgdev.demo import machine

REQUESTS: dict[str, dict[str, Any]] = {"job-a": {"gpus": 2}, "job-b": {"gpus": 1, "npus": 2}}


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.epilog = "It brings its own hardware and state, so only --cgroup-parent has an effect."


def main(arguments: argparse.Namespace) -> int:
    # Unwind on SIGTERM too, so that nothing is left behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="cgdev-demo-") as scratch:
        root = machine.sample(Path(scratch, "sample")).root
        node = cgdev.Node(
            sysroot=root,
            config=os.devnull,
            state_dir=Path(scratch, "state"),
            cgroup_parent=parser.options(arguments).get("cgroup_parent"),
        )
        print("This is a sample node: its GPUs and NPUs are stand-ins, not this machine's.\n")
        print_devices(node.devices(), USUAL)
        print()
        if os.geteuid() == 0:
            _confine(node, root)
        else:
            _plan(node)
    return 0


def _plan(node: cgdev.Node) -> None:
    # A plan leases nothing, so ask for both jobs' devices at once and deal them out.
    kinds = {"gpu": "gpus", "npu": "npus"}
    totals = {key: sum(r.get(key, 0) for r in REQUESTS.values()) for key in kinds.values()}
    both = node.grant("both", gpus=totals["gpus"], npus=totals["npus"], dry_run=True).devices
    names = {key: iter([d.name for d in both if d.kind == kind]) for kind, key in kinds.items()}
    for job, request in REQUESTS.items():
        devices = [next(names[key]) for key, count in request.items() for _ in range(count)]
        output.print_grant(node.grant(job, devices=devices, dry_run=True), planned=True)
    print("\nThis is only the plan: nothing was confined. Run it as root to have the kernel do it.")


def _confine(node: cgdev.Node, root: Path) -> None:
    paths = {f"/dev/{path.name}": str(path) for path in sorted((root / "dev").iterdir())}
    paths["/dev/null"] = os.devnull
    answers = {}
    with ExitStack() as stack:
        for name, request in REQUESTS.items():
            command = [sys.executable, "-m", "cgdev.demo.probe", *paths.values()]
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd="/"
            )
            stack.enter_context(process)
            job = stack.enter_context(node.grant(name, pid=process.pid, **request))
            output.print_grant(job, planned=False)
            assert process.stdin
            assert process.stdout
            print(file=process.stdin, flush=True)
            answers[name] = dict(zip(paths, json.loads(process.stdout.readline())))
        devices = node.devices()

    print("\nWhat the real kernel answered, with both jobs running:\n")
    owners = {node.path: device for device in devices for node in device.nodes}
    rows = [
        (
            path,
            owners[path].name if path in owners else "shared",
            *(a[path] for a in answers.values()),
        )
        for path in paths
    ]
    output.print_table(("NODE", "DEVICE", *(name.upper() for name in answers)), rows)
    for path, device in owners.items():
        for name, answer in answers.items():
            if answer[path] != ("open" if name in device.jobs else "EPERM"):
                raise cgdev.NodeFaultError(f"the kernel gave {name} {answer[path]!r} for {path}")
    print("\nEach job could open its own devices, and was refused all others. Both are released.")
