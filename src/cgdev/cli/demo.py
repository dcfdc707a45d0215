"""cgdev demo"""

import argparse
import os
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cgdev
from cgdev import api
from cgdev.cgroups import probe
from cgdev.cli import output, parser
from cgdev.cli.list import USUAL, print_devices
from cgdev.demo import machine

REQUESTS: dict[str, dict[str, Any]] = {"job-a": {"gpus": 2}, "job-b": {"gpus": 1, "npus": 2}}


def add_commands(add: parser.Add) -> None:
    command = add("demo", _demo)
    command.epilog = "It brings its own hardware and state, so only --cgroup-parent has an effect."


def _demo(arguments: argparse.Namespace) -> None:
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
        print_devices(api.list_devices(node._context), USUAL)
        print()
        if os.geteuid() == 0:
            _confine(node, root)
        else:
            _plan(node)


def _plan(node: cgdev.Node) -> None:
    # A dry run leases nothing, so ask for both jobs' devices at once, and divide them.
    both = node.grant("both", gpus=3, npus=2, dry_run=True).devices
    for job, devices in zip(REQUESTS, (both[:2], both[2:])):
        output.print_grant(node.grant(job, devices=devices, dry_run=True)._lease, planned=True)
    print("\nThis is only the plan: nothing was confined. Run it as root to have the kernel do it.")


def _confine(node: cgdev.Node, root: Path) -> None:
    paths = {f"/dev/{path.name}": str(path) for path in sorted((root / "dev").iterdir())}
    paths["/dev/null"] = os.devnull

    def ask() -> dict[str, str]:
        said = {name: probe.access(path, os.R_OK | os.W_OK) for name, path in paths.items()}
        return {name: "open" if word == probe.OPENS else word for name, word in said.items()}

    answers = {}
    with ExitStack() as stack:
        for name, request in REQUESTS.items():
            process = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
            job = stack.enter_context(node.grant(name, pid=process.pid, **request))
            output.print_grant(job._lease, planned=False)
            answers[name] = probe.inside([str(job.cgroup)], None, ask)
        devices = node.devices()

    print("\nWhat the real kernel answered, with both jobs running:\n")
    owners = {node.path: device for device in devices for node in device.nodes}
    rows = []
    for path in paths:
        owner = owners[path].name if path in owners else "shared"
        rows.append((path, owner, *(answer[path] for answer in answers.values())))
    output.print_table(("NODE", "DEVICE", *(name.upper() for name in answers)), rows)
    for path, device in owners.items():
        for name, answer in answers.items():
            if answer[path] != ("open" if name in device.jobs else "EPERM"):
                raise cgdev.NodeFaultError(f"the kernel gave {name} {answer[path]!r} for {path}")
    print("\nEach job could open its own devices, and was denied all others. Both are released.")
