"""Asks the server for a job's GPUs. During prologue.parallel a sister has no file that tells."""

from __future__ import annotations

import os
import shutil
import subprocess

from cgdev.errors import NodeFaultError, cause
from cgdev.schedulers.torque import mom
from cgdev.system.records import Record

# pbs_mom waits for prologue.parallel, and does nothing else meanwhile.
SECONDS = 20
# These come from the site's pbs_environment. A prologue's other variables can be the user's.
PASSED_ON = ("PATH", "LANG", "LD_LIBRARY_PATH", "PBS_DEFAULT", "PBS_SERVER")
USUAL_DIRECTORIES = ("/usr/local/bin", "/usr/bin", "/opt/torque/bin")


class Placement(Record):
    # The job's nodes as the server spells them, each once, the first node first.
    hosts: list[str]
    # Each "NODE-gpuN", as in the GPU file.
    gpus: list[str]
    # Whether PBS_NODENUM is a place in `hosts`. Torque 6 counts a node as often as exec_host names
    # it, and with `-W job_radix` a sister knows only its own branch of the tree.
    numbered: bool


def ask(program: str | None, job: str) -> Placement:
    program = program or _find()
    environment = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    attempt = f"cannot learn the job's GPUs from {program} -f -x"
    try:
        done = subprocess.run(
            [program, "-f", "-x", job],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment,
            timeout=SECONDS,
            check=False,
        )
        if done.returncode:
            said = " ".join(done.stderr.decode(errors="replace").split())[:200]
            raise NodeFaultError(f"{attempt}: it ended with status {done.returncode}: {said}")
        return parse(done.stdout)
    except subprocess.TimeoutExpired:
        raise NodeFaultError(f"{attempt}: no answer in {SECONDS} s") from None
    except (OSError, ValueError) as error:
        raise NodeFaultError(f"{attempt}: {cause(error)}") from None


def parse(output: bytes) -> Placement:
    # The server may show the id with another suffix, so it is not compared.
    jobs = mom.parse_xml(output).findall("Job")
    if len(jobs) != 1 or not jobs[0].findtext("exec_host"):
        raise ValueError("the answer is not one running job")
    slots = jobs[0].findtext("exec_host", "").split("+")
    gpus = jobs[0].findtext("exec_gpus", "").split("+")
    hosts = list(dict.fromkeys(slot.partition("/")[0] for slot in slots))
    return Placement(
        hosts=hosts,
        gpus=[gpu.replace("/", "") for gpu in gpus if gpu],
        numbered=len(hosts) == len(slots) and jobs[0].findtext("job_radix", "") in ("", "0"),
    )


def _find() -> str:
    directories = [*os.environ.get("PATH", "").split(":"), *USUAL_DIRECTORIES]
    found = shutil.which("qstat", path=":".join(filter(os.path.isabs, directories)))
    if not found:
        raise NodeFaultError("cannot find qstat, which a sister needs; set qstat in [torque]")
    return found
