"""Each card's health: what its provider says, and what PCI says of every family."""

from cgdev.errors import ConfigError, cause_with_path
from cgdev.hardware.inventory import Inventory
from cgdev.hardware.sysroot import Sysroot
from cgdev.model.devices import Device, Health, Level, whole_cards

# A fatal error has reset the link, and the count stays until the next boot.
PCI_ERRORS: dict[str, Level] = {"fatal": "pre-isolated", "nonfatal": "sub-healthy"}


def cards(inventory: Inventory) -> dict[str, Device]:
    return {card.id: card for card in whole_cards(inventory.devices)}


def read(inventory: Inventory, wanted: list[Device]) -> dict[str, Health]:
    root = inventory.machine
    found = {card.id: _bus_health(root, card) for card in wanted}
    for family, provider in inventory.providers.items():
        working = [card for card in wanted if card.family == family and card.working]
        try:
            told = provider.health(root, working) if working else {}
        except ConfigError:
            raise
        # Whatever a vendor's library does to one family, the others are still read.
        except Exception as error:
            told = {card.id: Health("unknown", (), cause_with_path(error)) for card in working}
        for identity, health in told.items():
            found[identity].append(health)
    return {identity: Health.worst(parts) for identity, parts in found.items()}


def _bus_health(root: Sysroot, card: Device) -> list[Health]:
    if not card.working:
        return [Health("isolated", (card.state,), card.reason)]
    found = []
    for kind, level in PCI_ERRORS.items() if card.pci else ():
        try:
            counts = root.fields(f"{card.directory}/aer_dev_{kind}", None)
        except OSError:
            continue  # Not every kernel and port keeps these.
        count = counts.get(f"TOTAL_ERR_{kind.upper()}", "0")
        if count != "0":
            found.append(Health(level, (f"pci-{kind}={count}",), f"{kind} PCI errors"))
    return found
