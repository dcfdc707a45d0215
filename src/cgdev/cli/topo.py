"""cgdev topo"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

from cgdev.cli import output, parser
from cgdev.diagnose import topo
from cgdev.errors import printable


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.epilog = "NVLink and HCCS do not show: only the vendors' own tools know them."


def main(arguments: argparse.Namespace) -> int:
    cards = topo.cards(parser.node(arguments).devices())
    if not cards:
        print("no accelerator and no RDMA adapter")
        return 0
    accelerators = [card for card in cards if card.kind != "rdma"] or cards
    rows = [[one.name, *(topo.link(one, other) for other in cards)] for one in accelerators]
    output.print_table(["NAME", *(card.name for card in cards)], rows)
    print()
    for kind, meaning in topo.LEGEND.items():
        if any(kind in row for row in rows):
            print(f"{kind:<5} {meaning}")
    for numa, branches in topo.tree(cards).items():
        print("", numa, *map(printable, _lines(branches, "")), sep="\n")
    return 0


def _lines(branches: dict[str, Any], indent: str) -> Iterator[str]:
    for place, (label, below) in enumerate(branches.items(), 1):
        is_last = place == len(branches)
        yield f"{indent}{'`-' if is_last else '|-'}{label}"
        yield from _lines(below, indent + ("  " if is_last else "| "))
