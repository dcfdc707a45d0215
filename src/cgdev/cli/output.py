"""Tables, JSON and shell text for standard output."""

from __future__ import annotations

import json

from cgdev.errors import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from cgdev.api import Job
    from cgdev.devices import Device

SCHEMA = 1


def print_json(**content: object) -> None:
    print(json.dumps({"schema": SCHEMA, **content}, indent=2))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str | None]]) -> None:
    """Borderless, as lsblk's, and never cut. An empty cell is a dash, so that awk can count."""
    cells = [list(header), *([printable(cell or "-") for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def shell_lines(variables: Mapping[str, str | None]) -> list[str]:
    import shlex

    return [
        f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
        for name, value in variables.items()
    ]


def print_grant(job: Job, planned: bool) -> None:
    names = ", ".join(device.name for device in job.devices) or "no accelerator"
    print(f"job {job.id} {'would get' if planned else 'has'} {names}")
    for device in job.devices:
        nodes = " ".join(node.path for node in device.nodes)
        print(printable(f"  {device.name}  {device.pci or '-'}  {device.model}  {nodes}".rstrip()))
    for name, value in job.env.items():
        if value is not None:
            print(printable(f"  {name}={value}"))
    if job.cgroup:
        print(printable(f"  cgroup {job.cgroup}"))


def print_devices(devices: Sequence[Device]) -> None:
    columns: dict[str, Callable[[Device], str | None]] = {
        "NAME": lambda device: device.name,
        "KIND": lambda device: device.kind,
        "PCI": lambda device: device.pci,
        "NUMA": lambda device: ",".join(map(str, device.numa)),
        "NODE": lambda device: device.nodes[0].path if device.nodes else None,
        "STATE": lambda device: device.state,
        "JOBS": lambda device: ",".join(device.jobs),
        "MODEL": lambda device: device.model,
    }
    for title, cell in (("PORTS", _ports), ("REASON", lambda device: device.reason)):
        if any(map(cell, devices)):
            columns[title] = cell
    print_table(list(columns), [[cell(device) for cell in columns.values()] for device in devices])


def _ports(device: Device) -> str | None:
    return ", ".join(
        f"{device.details['interface']}:{port['port']} "
        + " ".join(filter(None, (port["link_layer"], port["state"], port["rate"])))
        for port in device.details.get("ports", ())
    )
