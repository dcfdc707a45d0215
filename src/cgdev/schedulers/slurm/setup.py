"""`cgdev setup slurm`: the plugin, compiled for this Slurm, and scripts for sites without it."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import tempfile
from pathlib import Path

from cgdev.errors import BadInputError, NodeFaultError
from cgdev.schedulers.installation import template
from cgdev.schedulers.interface import File, Installation
from cgdev.system import programs

PLUGIN, JOB_GRES = "cgdev.so", "cgdev-job-gres"
# The printed files name this directory if none is given.
EXAMPLE_DIRECTORY = "/usr/local/lib/cgdev"
COMPILE_SECONDS = 600
SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin")
SCRIPTS = {
    "resume": "It puts the node back once the cause of a failed prolog is gone",
    "epilog": "The Epilog for a site that does not use the plugin",
    "prolog": "The Prolog for a site that does not use the plugin",
}
INSTRUCTIONS = """
To confine jobs, add this line to plugstack.conf, beside slurm.conf, and restart slurmd.
If the nodes are configless, add it on the controller, and run scontrol reconfigure:

    include {directory}/cgdev.conf

It needs ProctrackType=proctrack/cgroup, and PrologFlags=contain to adopt ssh sessions. Cgroup v1
also needs TaskPlugin=task/cgroup, and ConstrainDevices=yes in cgroup.conf.
Run this setup again whenever Slurm is upgraded: Slurm refuses another release's plugin.

Or, to leave confinement to Slurm and only keep track of devices, put these in slurm.conf:

    Prolog={directory}/cgdev-prolog
    Epilog={directory}/cgdev-epilog

A node whose prolog has failed comes back through cgdev-health.timer, which the install turns on.
With no systemd, have cron or Slurm's HealthCheckProgram run {directory}/cgdev-resume.
"""


def plan(command: list[str], directory: str | None) -> Installation:
    directory = directory or EXAMPLE_DIRECTORY
    # plugstack.conf has no quoting, and expands patterns.
    if re.search(r"[\s#*?\[\\]", directory):
        raise BadInputError(
            f"plugstack.conf cannot name {directory!r}; choose a directory without "
            "white space or any of # * ? [ \\"
        )
    prefix = _slurm_prefix()
    job_gres = template(f"slurm_hooks/{JOB_GRES}.c")
    path = ":".join(dict.fromkeys([*([f"{prefix}/bin"] if prefix else []), *SYSTEM_PATH]))
    options = dict(word.split("=", 1) for word in command if word.startswith("--"))
    plugin = template(
        "slurm_hooks/cgdev.c",
        KERNEL_LOG=_c_string(f"{options.get('--sysroot', '')}/dev/kmsg"),
        PATH=_c_string(f"PATH={path}"),
        COMMAND=", ".join(map(_c_string, command)),
        JOB_GRES=_c_string(f"{directory}/{JOB_GRES}"),
    )
    script = {"PATH": shlex.quote(path), "COMMAND": shlex.join(command)}
    files = [
        File(JOB_GRES, job_gres, 0o755, lambda: _compile(job_gres, prefix, plugin=False)),
        File(PLUGIN, plugin, 0o644, lambda: _compile(plugin, prefix, plugin=True)),
        File("cgdev.conf", template("slurm_hooks/cgdev.conf", PLUGIN=f"{directory}/{PLUGIN}")),
    ]
    for event, purpose in SCRIPTS.items():
        text = template("slurm_hooks/script.sh", EVENT=event, PURPOSE=purpose, **script)
        files.append(File(f"cgdev-{event}", text, 0o755))
    return Installation(files, INSTRUCTIONS.format(directory=directory), needs_timer=True)


def _slurm_prefix() -> str | None:
    """The prefix of the first Slurm in PATH, or None if that is the system's prefix."""
    srun = shutil.which("srun") or shutil.which("slurmd")
    prefix = srun and str(Path(srun).resolve().parents[1])
    return None if prefix in ("/", "/usr") else prefix


def _c_string(text: str) -> str:
    plain = b" ,-./:;=_()"
    escaped = (
        chr(byte) if bytes([byte]).isalnum() or byte in plain else f"\\{byte:03o}"
        for byte in os.fsencode(text)
    )
    return f'"{"".join(escaped)}"'


def _compile(source: str, prefix: str | None, plugin: bool) -> bytes:
    try:
        compiler, flags, link_flags = (
            shlex.split(os.environ.get(name, "")) for name in ("CC", "CFLAGS", "LDFLAGS")
        )
    except ValueError as error:
        raise BadInputError(f"cannot split CC, CFLAGS or LDFLAGS into words: {error}") from None
    if prefix:
        flags.append(f"-I{prefix}/include")
        for library in sorted(Path(prefix).glob("lib*/libslurm.so")):
            link_flags += [f"-L{library.parent}", "-Xlinker", f"-rpath={library.parent}"]
    link_flags += ["-shared", "-fPIC"] if plugin else ["-lslurm"]
    remedy = (
        "It needs a C compiler and Slurm's headers (libslurm-dev or slurm-devel). "
        "`cgdev setup slurm` prints the Prolog and Epilog scripts, which need neither"
    )
    with tempfile.TemporaryDirectory(prefix="cgdev-setup-") as work:
        Path(work, "cgdev.c").write_text(source)
        command = [*(compiler or ["cc"]), "-O2", "-Wall", "-Wextra", *flags]
        command += ["-o", f"{work}/built", f"{work}/cgdev.c", *link_flags]
        try:
            done = programs.run(command, COMPILE_SECONDS, env=os.environ)
        except NodeFaultError as error:
            raise NodeFaultError(f"{error}. {remedy}") from None
        if done.status:
            lines = done.errors.replace(f"{work}/", "").splitlines()
            first = next((x for x in lines if re.search("error|cannot", x)), "the compiler failed")
            raise NodeFaultError(f"cannot compile the plugin: {first}. {remedy}")
        return Path(work, "built").read_bytes()
