"""Takes a Torque or OpenPBS node offline, and undoes that and nothing else."""

from __future__ import annotations

from cgdev.errors import NodeFaultError
from cgdev.schedulers.drain import OURS, field, run

# What stood in the node's note before is kept behind this.
BEFORE = " | "
# OpenPBS's pbsnodes cuts a longer comment short.
LONGEST_COMMENT = 79


def drain(name: str, wanted: str | None, is_torque: bool) -> bool:
    key, flag, clear = ("note", "-N", "-c") if is_torque else ("comment", "-C", "-r")

    def look() -> tuple[bool, str]:
        # For a host whose vnodes differ, OpenPBS shows the state "<various>".
        shown = run("pbsnodes", *([] if is_torque else ["-v"]), name)
        return "offline" in field(shown, r"state = (\S+)").split(","), field(shown, f"{key} = (.*)")

    is_offline, note = look()
    is_ours = note.startswith(OURS)
    earlier = note.partition(BEFORE)[2] if is_ours else note
    if wanted and not is_torque:
        # The server takes its own comment away by itself, but would keep our copy for good.
        earlier = "" if earlier.startswith("node down") else earlier
        room = LONGEST_COMMENT - (len(BEFORE + earlier) if earlier else 0)
        wanted = wanted[: max(room, len(OURS) + 1)].rstrip()
    new = BEFORE.join(filter(None, (wanted, earlier)))
    new = new if is_torque else new[:LONGEST_COMMENT].rstrip()
    if wanted is None and is_ours:
        run("pbsnodes", clear, flag, new, name)
    elif wanted and (not is_offline or (is_ours and new != note)):
        run("pbsnodes", "-o", flag, new, name)
    else:
        return False
    # Torque's pbsnodes exits with 0 even where the server has refused.
    if is_torque and look()[0] != bool(wanted):
        raise NodeFaultError("the server refused; is root on this node one of its operators?")
    return True
