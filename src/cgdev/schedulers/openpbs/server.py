"""What the server has for this host's vnodes, and the drain by its commands."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from cgdev.errors import NodeFaultError
from cgdev.schedulers import client, pbsnodes
from cgdev.system.files import read_text

RESOURCES = {"ngpus": "gpu", "nnpus": "npu"}
# pbs_mom does nothing else while a begin waits for this.
SECONDS = 10


class Vnode(NamedTuple):
    is_offline: bool = False
    comment: str = ""
    # Of `RESOURCES`, those that have a value.
    counts: Mapping[str, int] = {}


def vnodes(host: str) -> dict[str, Vnode]:
    """`host` may be a node's name too, which `pbsnodes -H` does not take. That fetches all too."""
    shown = dict(re.findall(r"(?m)^(\S+)\n((?:[ \t].*\n?)*)", run("pbsnodes", "-av")))
    hosts = {
        n: client.field(text, r"resources_available\.host = (.*)") for n, text in shown.items()
    }
    for wanted in (host.lower(), host.lower().partition(".")[0]):
        if ours := {own for name, own in hosts.items() if wanted in (name.lower(), own.lower())}:
            return {name: _vnode(text) for name, text in shown.items() if hosts[name] in ours}
    raise NodeFaultError(f"the server has no host {host}")


def _vnode(text: str) -> Vnode:
    counts = {r: client.field(text, rf"resources_available\.{r} = (\d+)$") for r in RESOURCES}
    comment = client.field(text, "comment = (.*)")
    return Vnode(
        "offline" in client.field(text, r"state = (\S+)").split(","),
        # The server takes its own comment away by itself, but would keep our copy for good.
        "" if comment.startswith(("node down: ", "node down for provisioning: ")) else comment,
        {resource: int(count) for resource, count in counts.items() if count},
    )


def new_comments(host: str, wanted: str | None, only: Sequence[str] = ()) -> dict[str, str]:
    """For the vnodes that are to go offline for `wanted`, or else to come back."""
    notes = {
        n: pbsnodes.new_note(v.is_offline, v.comment, wanted, only) for n, v in vnodes(host).items()
    }
    return {name: note for name, note in notes.items() if note is not None}


def drain(host: str, wanted: str | None) -> bool:
    """Vnode by vnode: pbsnodes would set all of the host's, and so an administrator's too."""
    comments = new_comments(host, wanted)
    for name, comment in comments.items():
        # qmgr has no escapes.
        quoted = f'"{comment}"' if '"' not in comment else "'" + comment.replace("'", "`") + "'"
        if wanted:
            orders = [f"set node {name} comment = {quoted}, state += offline"]
        else:
            last = (
                f"set node {name} comment = {quoted}" if comment else f"unset node {name} comment"
            )
            orders = [f"set node {name} state -= offline", last]
        for order in orders:
            run("qmgr", "-c", order)
    return bool(comments)


def run(*command: str) -> str:
    return client.run(*command, env=_variables(), seconds=SECONDS)


def _variables() -> dict[str, str]:
    """A hook's PATH lacks PBS's own commands."""
    with suppress(OSError):
        conf = read_text(os.environ.get("PBS_CONF_FILE", "/etc/pbs.conf"))
        if found := re.search(r"(?m)^PBS_EXEC=(\S+)", conf):
            return {"PATH": f"{found[1]}/bin:{os.environ.get('PATH', '')}"}
    return {}
