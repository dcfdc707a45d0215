"""The node's GRES in the order of their indexes, as `slurmd -G` prints them.

slurmd reads its files when it starts, so it is asked once for each start. The plugin does that at
the start itself. Without it, the first prolog does. A step never does: inside a job's cgroup, the
vendors' libraries would see that job's devices alone.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Any

from cgdev.context import Context
from cgdev.errors import NodeFaultError
from cgdev.schedulers.slurm import hostlist
from cgdev.schedulers.slurm.conf import Slot
from cgdev.system import cache, processes, programs, syslog
from cgdev.system.files import boot_id, read_text
from cgdev.system.processes import Process

# The devices under each name. A GRES that is only counted has one, with no files.
Order = dict[str, list[Slot]]

DAEMON = "slurmd"
# slurmd waits 20 s for a file that is absent.
SECONDS = 30.0
LINE = r"Gres Name=(\S+) Type=(\S+) Count=(\d+)(?: Index=\d+)? ID=\d+(?: File=(\S+))?"
# The prolog's hook is its child, or its grandchild through slurmstepd or a site's script.
MOST_GENERATIONS = 6
# By these the daemon finds the vendors' libraries, and knows that systemd has given it a cgroup.
INHERITED = ("PATH", "LD_LIBRARY_PATH", "INVOCATION_ID")


def at_start(context: Context, conf: str) -> None:
    daemon = _ancestor()
    if daemon is None:
        raise NodeFaultError("only slurmd can call this hook")
    node = _option(_words(daemon), "-N")
    with suppress(FileNotFoundError):
        for name in os.listdir(_directory(context)) if node is None else ():
            os.unlink(_path(context, name))
    _ask_and_keep(context, daemon, node, conf, SECONDS)


def for_prolog(context: Context, node: str, conf: str, seconds: float) -> Order | None:
    kept = _load(context, node)
    # slurmd may fork once more after the plugin's call, and so is not known by its pid.
    daemon = None if kept and os.environ.get("CGDEV_PLUGIN") else _ancestor()
    if daemon and not (kept and kept["daemon"] == list(daemon)):
        return _ask_and_keep(context, daemon, node, conf, min(seconds, SECONDS))
    return _order(kept)


def last_told(context: Context, node: str) -> Order | None:
    """None where slurmd has not been asked, or could not be."""
    return _order(_load(context, node))


def parse(printed: str) -> Order:
    order: Order = {}
    for name, kind, count, files in re.findall(LINE, printed):
        if count == "0":
            continue
        paths = hostlist.expand(files) if files else []
        # One device can have several files.
        groups = [paths] if count == "1" or not paths else [[path] for path in paths]
        slots = (Slot(None if kind == "(null)" else kind.lower(), tuple(g)) for g in groups)
        order.setdefault(name.lower(), []).extend(slots)
    return order


def _ask_and_keep(
    context: Context, daemon: Process, node: str | None, conf: str, seconds: float
) -> Order | None:
    order = None
    try:
        order = _ask(daemon, node, conf, seconds)
    except (NodeFaultError, OSError, ValueError) as error:
        syslog.complain(f"the order of the GRES is worked out from Slurm's files: {error}")
    cache.save(_path(context, node), boot_id(), {"daemon": daemon, "order": order})
    return order


def _ask(daemon: Process, node: str | None, conf: str, seconds: float) -> Order | None:
    words = _words(daemon)
    # Under another name it detects nothing. And without -v, SlurmdDebug can silence it.
    command = [DAEMON, "-G", "-v", "-f", conf, *(["-N", node] if node else [])]
    # A dynamic node has no line in slurm.conf.
    command += [word for word in words if word == "-Z" or word.startswith("-F")]
    command += ["--conf", line] if (line := _option(words, "--conf")) else []
    own = (v.partition("=") for v in read_text(f"/proc/{daemon.pid}/environ").split("\0"))
    env = {name: value for name, _, value in own if name in INHERITED}
    program = f"/proc/{daemon.pid}/exe"
    done = programs.run(
        command, seconds, env=env, most_errors=programs.MOST_OUTPUT, executable=program
    )
    if done.status:
        raise NodeFaultError(f"slurmd -G failed: {done.last_words}")
    printed = done.output + done.errors
    if printed.count("Gres Name=") != len(re.findall(LINE, printed)):
        raise ValueError("slurmd -G prints its GRES in a form that cgdev does not know")
    # Silence is no proof that the node has no GRES, and the files tell that as well.
    return parse(printed) or None


def _ancestor() -> Process | None:
    pid = os.getppid()
    for _ in range(MOST_GENERATIONS):
        if processes.name_of(pid) == DAEMON and processes.owner(pid) == 0:
            return processes.find(pid)
        if (status := processes.status(pid)) is None:
            break
        pid = status.parent
    return None


def _words(daemon: Process) -> list[str]:
    return read_text(f"/proc/{daemon.pid}/cmdline").split("\0")[1:]


def _option(words: list[str], flag: str) -> str | None:
    joined = f"{flag}=" if flag.startswith("--") else flag
    for word, following in zip(words, words[1:]):
        if word == flag or word.startswith(joined):
            return following if word == flag else word.removeprefix(joined)
    return None


def _directory(context: Context) -> str:
    return f"{context.run_directory}/slurmd"


def _path(context: Context, node: str | None) -> str:
    """A slurmd that is given no name finds its own, and is the only one on its host."""
    return f"{_directory(context)}/{node or '@host'}"


def _load(context: Context, node: str) -> Any:
    return cache.load(_path(context, node), boot_id()) or cache.load(
        _path(context, None), boot_id()
    )


def _order(kept: Any) -> Order | None:
    if not kept or kept["order"] is None:
        return None
    return {n: [Slot(t, tuple(files)) for t, files in slots] for n, slots in kept["order"].items()}
