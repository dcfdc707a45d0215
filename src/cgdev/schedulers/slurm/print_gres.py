"""Runs `slurmd -G` beside the live slurmd, without disturbing that daemon.

`-G` goes through most of the daemon's start before it prints. From 22.05 to 26.05, it would:

- open slurmd's log, and tell each running slurmstepd to open its log again, at another level;
- write hwloc's topology into the spool directory, where each slurmstepd reads it (before 25.05);
- set up the daemon's cgroups, and lift the limits of CoreSpecCount and MemSpecLimit;
- under auth/slurm, take over the socket by which the node's commands authenticate;
- with -F, register with the controller, as a node that has no GRES.

So `slurmd -G` gets a copy of the configuration that has none of these effects.
"""

from __future__ import annotations

import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from cgdev.cgroups import tree
from cgdev.errors import NodeFaultError
from cgdev.schedulers.slurm import DAEMON
from cgdev.schedulers.slurm.conf import SPECIALIZATION, Conf, release_in
from cgdev.schedulers.slurm.daemon import Daemon
from cgdev.system import forked, programs
from cgdev.system.files import write_atomically

# slurmd finds the vendors' libraries through these variables.
INHERITED = ("PATH", "LD_LIBRARY_PATH")
# Earlier releases get the plugin for cgroup v1 instead, which does nothing when it starts.
CAN_DISABLE_CGROUPS = (24, 5)
MOST_CPUS = 8192
ROOT_CPUSETS = ("/sys/fs/cgroup/cpuset", "/sys/fs/cgroup")


def run(daemon: Daemon, node: str | None, conf: str, scratch: str, seconds: float) -> str:
    """Return all that `slurmd -G` prints. `conf` is copied below the directory `scratch`."""
    env = {name: value for name, value in daemon.variables().items() if name in INHERITED}
    # Slurm's own way, from 25.11.3, to keep auth/slurm from making its socket.
    env["SLURM_CONFIG_FETCH"] = "1"

    def slurmd(*words: str) -> str:
        # Under any other program name, slurmd detects no GPU.
        done = programs.run(
            [DAEMON, *words],
            seconds,
            env=env,
            most_errors=programs.MOST_OUTPUT,
            executable=daemon.program,
        )
        if done.status:
            # The last line often says only that slurmd has failed.
            errors = "; ".join(done.errors.splitlines()[-3:])[-400:]
            raise NodeFaultError(f"slurmd {words[0]} failed: {errors}")
        return done.output + done.errors

    cgroups = "disabled" if release_in(slurmd("-V")) >= CAN_DISABLE_CGROUPS else "cgroup/v1"
    with tempfile.TemporaryDirectory(prefix="slurmd-G-", dir=scratch) as directory:
        # Without -v, SlurmdDebug can suppress the output.
        words = ["-G", "-v", "-L", os.devnull, "-f", _private_copy(conf, directory, cgroups)]
        words += ["-N", node] if node else []
        # A dynamic node has no line in slurm.conf.
        words += ["-Z"] if daemon.has_flag("Z") else []
        words += ["--conf", daemon.node_settings] if daemon.node_settings else []
        if not _reserves_cores(daemon, conf):
            return slurmd(*words)

        def on_every_core() -> str:
            _enter_root_cpuset()
            return slurmd(*words)

        return str(forked.call("slurmd -G", on_every_core, None))


def _private_copy(conf: str, directory: str, cgroup_plugin: str) -> str:
    """Copy slurm.conf into a tree of links to its neighbours, so that each Include still works."""
    original = Path(conf).parent.resolve() / Path(conf).name
    mirror = Path(directory, "root")
    for parent, name in zip(reversed(original.parents), original.parts[1:]):
        mirror.mkdir()
        for entry in set(os.listdir(parent)) - {name, "cgroup.conf", "slurm.key", "slurm.jwks"}:
            (mirror / entry).symlink_to(parent / entry)
        mirror /= name
    # Of two values for one key, Slurm takes the last.
    mirror.write_bytes(original.read_bytes() + b"\n\nSlurmdSpoolDir=/dev/null\n")
    mirror.with_name("cgroup.conf").write_text(f"CgroupPlugin={cgroup_plugin}\n")
    # auth/slurm insists on a key, and a configless node keeps its own elsewhere.
    write_atomically(str(mirror.with_name("slurm.key")), os.urandom(64), mode=0o600)
    return str(mirror)


def _reserves_cores(daemon: Daemon, conf: str) -> bool:
    is_dynamic = re.search("|".join(SPECIALIZATION), daemon.node_settings or "", re.IGNORECASE)
    return bool(is_dynamic) or Conf(conf, "").reserves_cores


def _enter_root_cpuset() -> None:
    """Use all cores, as slurmd does when it detects GPUs. Slurm drops a GPU whose cores differ."""
    for root in ROOT_CPUSETS:
        if os.path.exists(f"{root}/cgroup.procs"):
            with suppress(NodeFaultError):  # A container's root takes no process.
                tree.enter(root, os.getpid())
            break
    os.sched_setaffinity(0, range(MOST_CPUS))
