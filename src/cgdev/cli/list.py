"""cgdev list"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterable, Iterator

from cgdev import api
from cgdev.cli import output, parser
from cgdev.jobs.membership import Membership
from cgdev.model.devices import Device

# As `details`, this object marks the row of a partitioned card, which has no state of its own.
CARD: dict[str, object] = {}


def _joined(values: Iterable[object]) -> str:
    return ",".join("-" if value is None else str(value) for value in values)


def _ports(device: Device) -> str:
    return ", ".join(
        f"{device.details['interface']}:{port['port']} "
        + " ".join(filter(None, (port["link_layer"], port["state"], port["rate"])))
        for port in device.details.get("ports", ())
    )


COLUMNS: dict[str, Callable[[Device], str | None]] = {
    "NAME": lambda device: device.name,
    "KIND": lambda device: device.kind,
    "VENDOR": lambda device: device.vendor,
    "MODEL": lambda device: device.model,
    "PCI": lambda device: device.pci,
    "UUID": lambda device: device.uuid,
    "NUMA": lambda device: _joined(device.numa),
    "NODE": lambda device: _joined(node.path for node in device.nodes[:1]),
    "MINOR": lambda device: _joined(node.minor for node in device.nodes[:1]),
    "VENDOR-INDEX": lambda device: _joined([device.vendor_index]),
    "JOB-INDEX": lambda device: _joined(device.job_indexes),
    "STATE": lambda device: None if device.details is CARD else device.state,
    "JOBS": lambda device: _joined(device.jobs),
    "USERS": lambda device: _joined(device.users),
    # `print_devices` fills this column.
    "MINE": lambda device: None,
    "PORTS": _ports,
    "REASON": lambda device: device.reason,
}
USUAL = ["NAME", "KIND", "PCI", "NUMA", "NODE", "STATE", "JOBS", "USERS", "MODEL"]
SHOWN_IF_FILLED = ["MINE", "PORTS", "REASON"]
# An entry of -o that stands for the usual columns.
AND_USUAL = "+"


def add_commands(add: parser.Add) -> None:
    command = add("list", _list)
    command.add_argument("--all", action="store_true", help="add every other PCI function")
    form = command.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument(
        "-o",
        "--output",
        type=_titles,
        default=[AND_USUAL],
        metavar="COLUMNS",
        help=f"these columns, or with a leading + the usual ones and these: {', '.join(COLUMNS)}",
    )


def _titles(text: str) -> list[str]:
    words = text.removeprefix("+").upper().replace("_", "-").split(",")
    titles = [{"JOB": "JOBS", "USER": "USERS"}.get(word.strip(), word.strip()) for word in words]
    for title in titles:
        if title not in COLUMNS:
            raise argparse.ArgumentTypeError(f"no column {title!r}; there are {', '.join(COLUMNS)}")
    return [AND_USUAL, *titles] if text.startswith("+") else titles


def _list(arguments: argparse.Namespace) -> None:
    context = parser.context(arguments)
    devices = api.list_devices(context, arguments.all)
    if arguments.json:
        output.print_json(devices=[device.as_json() for device in devices])
    else:
        own_jobs = Membership(context.ledger()).jobs(os.getpid())
        print_devices(devices, arguments.output, own_jobs[0].job if own_jobs else None)


def print_devices(devices: list[Device], titles: list[str], own_job: str | None = None) -> None:
    columns = dict(COLUMNS)
    columns["MINE"] = lambda device: "*" if own_job in device.jobs else None
    if titles[0] == AND_USUAL:
        filled = [title for title in SHOWN_IF_FILLED if any(map(columns[title], devices))]
        titles = list(dict.fromkeys([*USUAL, *filled, *titles[1:]]))
    rows = _with_cards(devices) if "NAME" in titles else devices
    output.print_table(titles, [[columns[title](row) for title in titles] for row in rows])


def _with_cards(devices: list[Device]) -> Iterator[Device]:
    """Put each card's row above its partitions. In a pipe they are only indented, for awk."""
    is_terminal = sys.stdout.isatty()
    cards = [None, *(device.card for device in devices), None]
    for before, device, after in zip(cards, devices, cards[2:]):
        if device.card is None:
            yield device
            continue
        if device.card != before:
            name = device.card_name
            card = Device(device.card, device.family, device.kind, device.vendor, "", device.pci)
            yield card._replace(name=name, numa=device.numa, details=CARD)
        branch = ("├─" if after == device.card else "└─") if is_terminal else "  "
        yield device._replace(name=branch + device.name)
