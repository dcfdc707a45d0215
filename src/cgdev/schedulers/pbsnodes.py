"""Takes a Torque node offline, and undoes that and nothing else. OpenPBS shares the rule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from cgdev.errors import NodeFaultError
from cgdev.schedulers.client import field, run
from cgdev.schedulers.drain import OURS, is_meant

# What stood in the node's note before is kept behind this.
BEFORE = " | "


def drain_torque(
    name: str, wanted: str | None, only: Sequence[str] = (), env: Mapping[str, str] | None = None
) -> bool:
    def look() -> tuple[bool, str]:
        shown = run("pbsnodes", name, env=env)
        return "offline" in field(shown, r"state = (\S+)").split(","), field(shown, "note = (.*)")

    note = new_note(*look(), wanted, only)
    if note is None:
        return False
    run("pbsnodes", "-o" if wanted else "-c", "-N", note, name, env=env)
    # It exits with 0 even where the server has refused.
    if look()[0] != bool(wanted):
        raise NodeFaultError("the server refused; is root on this node one of its operators?")
    return True


def torque_count(name: str, kind: str, env: Mapping[str, str] | None = None) -> int | None:
    """The node's slots, or None where pbs_mom reports its own GPUs, which overrides any count."""
    shown = run("pbsnodes", name, env=env)
    if kind == "gpus" and field(shown, "gpu_status = (.*)"):
        return None
    return int(field(shown, rf"{kind} = (\d+)") or 0)


def new_note(is_offline: bool, note: str, wanted: str | None, only: Sequence[str]) -> str | None:
    """For a node that is to go offline for `wanted`, or else to come back. None leaves it alone."""
    is_ours = note.startswith(OURS)
    reason, _, earlier = note.partition(BEFORE) if is_ours else ("", "", note)
    if wanted is None:
        return earlier if is_ours and is_meant(reason, only) else None
    if is_offline and (not is_ours or reason == wanted):
        return None
    return BEFORE.join(filter(None, (wanted, earlier)))
