"""Times Torque's installed hooks against a bare `python -I -c pass`, on cgroup v1 and v2.

    python benchmarks/torque.py        as root

This process plays pbs_mom on a stand-in node of 8 GPUs, inside a scratch cgroup. Each round starts
a job of 2 GPUs beside three that keep running. Everything runs in a fresh virtual environment,
because a slow .pth file would lengthen the bare start and flatter the ratio.

A job's start is the prologue and then the job starter, whose CPU time includes the join service's.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from rig import (
    Times,
    bare_start,
    busy_gpu_node,
    clean_python,
    options,
    print_ratios,
    scratch_cgroups,
    timed,
)

ROUNDS = 61
BARE = "python -I -c pass"


def one_job(python: str, home: Path, job: str) -> dict[str, Times]:
    (home / "aux" / job).write_text("node\n")
    (home / "aux" / f"{job}gpu").write_text("node-gpu6\nnode-gpu7\n")
    variables = {"PBS_NODENUM": "0", "PBS_MSHOST": "node", "PBS_NODEFILE": f"{home}/aux/{job}"}
    head, resources = [job, "root", "root", "name"], "nodes=1:gpus=2"
    reader, writer = os.pipe()
    starter = os.fork()
    if starter == 0:
        try:
            os.setsid()
            prologue = [f"{home}/mom_priv/prologue", *head, resources, "batch", "", "script"]
            task = [f"{home}/mom_priv/cgdev-starter", "/bin/true"]
            times = {
                BARE: bare_start(python),
                "prologue": timed(prologue, variables),
                "job starter": timed(task, {"PBS_JOBID": job}),
            }
            os.write(writer, json.dumps(times).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        times = json.load(pipe)
    os.waitpid(starter, 0)
    epilogue = [f"{home}/mom_priv/epilogue", *head, str(starter), resources, "", "batch", "", "0"]
    return {**times, "epilogue": timed(epilogue, variables)}


def measure(
    python: str, home: Path, parent: str, config: bool
) -> tuple[dict[str, list[tuple[Times, Times]]], float]:
    """Each step's times beside the bare start's, and the prologue's peak memory."""
    keywords = busy_gpu_node(home, parent, "[torque]\nmax_npus = 4\n" * config)
    (home / "aux").mkdir()
    (home / "mom_priv/jobs").mkdir(parents=True)
    (home / "mom_priv/mom.lock").write_text(f"{os.getpid()}\n")
    (home / "mom_priv/config").write_text(f"$job_starter {home}/mom_priv/cgdev-starter\n")
    setup = [python, "-I", "-m", "cgdev", *options(keywords), "setup", "torque"]
    setup.append(f"--install={home}/mom_priv")
    subprocess.run(setup, check=True, stdout=subprocess.DEVNULL)
    (home / "state/torque.sock").unlink(missing_ok=True)
    with subprocess.Popen([home / "mom_priv/cgdev-service"]) as service:
        try:
            while service.poll() is None and not (home / "state/torque.sock").exists():
                time.sleep(0.01)
            before = cpu_with_children(service.pid)
            rounds = [one_job(python, home, f"{number}.server") for number in range(ROUNDS)]
            serving = (cpu_with_children(service.pid) - before) / ROUNDS
            peak = peak_megabytes(python, home)
        finally:
            service.kill()
    for times in rounds:
        times["job starter"][1] += serving
        times["job's start"] = [a + b for a, b in zip(times["prologue"], times["job starter"])]
    return {step: [(times[step], times[BARE]) for times in rounds] for step in rounds[0]}, peak


def peak_megabytes(python: str, home: Path) -> float:
    """The kernel's figure for a child includes its parent's size, so the hook reports its own."""
    prologue, report = home / "mom_priv/prologue", home / "status"
    last = f'main(); open("{report}", "w").write(open("/proc/self/status").read()); os._exit(0)'
    prologue.write_text(prologue.read_text().replace("os._exit(main())", last))
    (home / "mom_priv/cgdev-starter").write_text("#!/bin/true\n")
    one_job(python, home, "last.server")
    return int(report.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def cpu_with_children(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:4]) * 1000


def main() -> None:
    print("cgroup  config  step                  clock  ratio       CPU  ratio")
    with tempfile.TemporaryDirectory(prefix="cgdev-benchmark-") as scratch:
        python = clean_python(Path(scratch, "venv"))
        for (version, config), home, parent in scratch_cgroups((False, True)):
            steps, peak = measure(python, home, parent, config)
            print_ratios(f"v{version}      {'file' if config else 'none':7}", steps)
            print(f"{'':16}the prologue's peak memory: {peak:.1f} MB")


if __name__ == "__main__":
    if os.geteuid() != 0:
        sys.exit("this benchmark needs root")
    main()
