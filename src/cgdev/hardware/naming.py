"""The record of the node's cards, which keeps a name with its card for good."""

from cgdev.model.devices import KINDS, Device

GONE = "it was recorded on this node and is gone"


def assign(
    found: list[Device], recorded: list[Device], prefixes: dict[str, str]
) -> tuple[list[Device], list[Device]]:
    """Name what was found, and add what was lost. Returns that list and the record to keep.

    `prefixes` gives each family's name prefix. Recorded cards of other families are ignored.
    """
    cards = {card.id: card for card in recorded}
    taken = {card.name for card in recorded}
    # Until its driver has spoken, the vendor's order is unknown and a family's names may change.
    settled = {device.family for device in found if device.working}
    names: dict[str, str] = {}
    counters = dict.fromkeys(prefixes.values(), 0)
    devices = []
    for device in sorted(found, key=lambda device: device.family not in settled):
        key = device.card_id
        known = cards.get(key)
        if known and known.family != device.family:
            known = None  # Another kind of card is in the slot now.
        if key not in names:
            prefix = prefixes[device.family]
            while not known and f"{prefix}{counters[prefix]}" in taken:
                counters[prefix] += 1
            names[key] = known.name if known else f"{prefix}{counters[prefix]}"
            taken.add(names[key])
        named = device._replace(name=names[key])
        if device.card:
            devices.append(named._replace(name=".".join([named.name, *map(str, device.partition)])))
            # Partitions come and go, so only their card is recorded.
            if not (known and _has_worked(known)):
                cards[key] = _as_recorded(named._replace(id=key, card=None, uuid=None, nodes=()))
        else:
            devices.append(named if device.working or not known else _as_it_was(named, known))
            if device.working or (not known and device.family in settled):
                # A UUID that only the vendor's library knows is not forgotten at a job's start.
                uuid = device.uuid or (known.uuid if known else None)
                kept = named if device.working else named._replace(nodes=(), vendor_index=None)
                cards[key] = _as_recorded(kept._replace(uuid=uuid))
    # A card that was recorded before its driver had told its identity is not lost once it has.
    slots = {device.pci for device in found if device.pci}
    cards = {i: c for i, c in cards.items() if i in names or c.nodes or c.pci not in slots}
    lost = [
        _as_it_was(card._replace(state="missing", reason=GONE, nodes=()), card)
        for card in cards.values()
        if card.id not in names and card.family in prefixes
    ]
    return devices + lost, list(cards.values())


def _has_worked(known: Device) -> bool:
    """Only a working card's numbers are recorded. One that was always split has no device files."""
    return bool(known.nodes) or known.vendor_index is not None


def _as_it_was(device: Device, known: Device) -> Device:
    """A request for a broken card is the node's fault, so the card must still answer to it."""
    paths = tuple(node.path for node in known.nodes)
    uuid, worked = device.uuid or known.uuid, _has_worked(known)
    return device._replace(model=known.model, uuid=uuid, former_paths=paths, has_worked=worked)


def _as_recorded(device: Device) -> Device:
    # A port's state changes by the minute, and the record must not be rewritten each time.
    details = {key: value for key, value in device.details.items() if key != "ports"}
    kept = {name: getattr(device, name) for name in Device.stored_fields()}
    return Device(**kept)._replace(details=details)


def order(device: Device) -> tuple[int, str, int, tuple[int, ...]]:
    """A sort key: GPUs, NPUs, the site's own families, then adapters, each by number."""
    card = device.card_name
    prefix = card.rstrip("0123456789")
    rank = KINDS.index(device.kind)
    return rank, prefix, int(card[len(prefix) :]), device.partition
