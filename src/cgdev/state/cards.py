"""inventory.json: the node's cards as root last saw them, which keeps a name with its card."""

import os
from typing import Any

from cgdev.errors import NodeFaultError
from cgdev.model.devices import Device, load_device
from cgdev.state import store


class CardRecord:
    """The file in /var/lib, with a stand-in in /run for as long as /var cannot be written."""

    def __init__(self, lib_directory: str, run_directory: str) -> None:
        self._lasting = f"{lib_directory}/inventory.json"
        self._stand_in = f"{run_directory}/inventory-unsaved.json"

    def load(self) -> list[Device]:
        remedy = "move it away, and the cards are named again; leases are not affected"
        for path in (self._stand_in, self._lasting):
            cards = store.load(path, _parse, remedy)
            if cards is not None:
                return cards
        return []

    def save(self, cards: list[Device]) -> None:
        """The caller holds the lock."""
        document = {"cards": cards}
        try:
            store.save(self._lasting, document, sync=True)
        except NodeFaultError:
            store.save(self._stand_in, document)
        else:
            if os.path.exists(self._stand_in):
                os.unlink(self._stand_in)


def _parse(document: dict[str, Any]) -> list[Device]:
    return [load_device(card) for card in document["cards"]]
