"""The node's GRES in the order of their indexes, as `slurmd -G` prints them.

slurmd reads its files when it starts, so it is asked once for each start. The plugin does that at
the start itself. Without it, the first prolog does. A step never does: inside a job's cgroup, the
vendors' libraries would see that job's devices alone.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cgdev.cgroups import mounts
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
LIMITS = ("cpuset.cpus", "cpuset.mems", "memory.max")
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
    # slurmd may fork once more after this call, and the plugin calls at each start anyway.
    _ask_and_keep(context, daemon, None, node, conf, SECONDS)


def for_prolog(context: Context, node: str, conf: str, seconds: float) -> Order | None:
    kept = _load(context, node)
    if kept and not _is_reloaded(kept, conf, min(seconds, SECONDS) / 2):
        return _order(kept)
    daemon = _ancestor()
    if daemon is None:
        return _order(kept)
    keeper = kept["keeper"] if kept else daemon
    return _ask_and_keep(context, daemon, keeper, node, conf, min(seconds, SECONDS))


def last_told(context: Context, node: str) -> Order | None:
    """None where the slurmd that runs now has not been asked, or could not be."""
    return _order(_load(context, node))


def _is_reloaded(kept: Any, conf: str, seconds: float) -> bool:
    """Before 23.11, `scontrol reconfigure` has slurmd read gres.conf again with no new start."""
    changed = _changed(conf)
    if changed == kept["changed"]:
        return False
    env = {**os.environ, "SLURM_TIME_FORMAT": "%s"}
    with suppress(NodeFaultError):
        shown = programs.output(["scontrol", "show", "config"], seconds, env=env)
        if found := re.match(r"Configuration data as of (\d+)", shown):
            return int(found[1]) >= int(changed)
    return False


def _changed(conf: str) -> float:
    with suppress(OSError):
        return os.stat(os.path.join(os.path.dirname(conf), "gres.conf")).st_ctime
    return 0.0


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
    context: Context,
    daemon: Process,
    keeper: Process | None,
    node: str | None,
    conf: str,
    seconds: float,
) -> Order | None:
    """The answer holds for as long as `keeper` lives."""
    order, changed = None, _changed(conf)
    try:
        with _limits_kept(daemon):
            order = _ask(daemon, node, conf, seconds)
    except (NodeFaultError, OSError, ValueError) as error:
        syslog.complain(f"the order of the GRES is worked out from Slurm's files: {error}")
    cache.save(
        _path(context, node), boot_id(), {"keeper": keeper, "changed": changed, "order": order}
    )
    return order


@contextmanager
def _limits_kept(daemon: Process) -> Iterator[None]:
    """On v2, -G lifts the limits that CoreSpecCount and MemSpecLimit have put on the daemon."""
    cgroups = [h.cgroup_of(daemon.pid) for h in mounts.mounted() if h.version == 2]
    paths = (f"{cgroup}/{name}" for cgroup in cgroups for name in LIMITS)
    before = {path: read_text(path) for path in paths if os.path.exists(path)}
    try:
        yield
    finally:
        for path, value in before.items():
            if read_text(path) != value:
                with open(path, "w") as file:
                    file.write(value)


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
    for name in (node, None):
        kept = cache.load(_path(context, name), boot_id())
        if kept and not (kept["keeper"] and processes.is_gone(Process(*kept["keeper"]))):
            return kept
    return None


def _order(kept: Any) -> Order | None:
    if not kept or kept["order"] is None:
        return None
    return {n: [Slot(t, tuple(files)) for t, files in slots] for n, slots in kept["order"].items()}
