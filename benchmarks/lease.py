"""Times a grant by the command and by the library, and what a job's filter adds to an open.

python benchmarks/lease.py        as root, with Debian's cgroup-tools for the comparison
"""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from rig import bare_start, clean_python, gpu_node, options, scratch_cgroups

import cgdev
from cgdev.cgroups import mounts

ROUNDS = 41
STRICT = 'policy = "strict"\nallow = ["c 10:200", "c 10:229", "c 10:232", "c 10:237", "b 7:*"]\n'
OPENER = """
import os, sys, time
for line in sys.stdin:
    path, start = line[:-1], time.thread_time()
    for _ in range(20000):
        os.close(os.open(path, os.O_RDWR)) if path == "/dev/null" else os.access(path, 6)
    print((time.thread_time() - start) / 20000 * 1e6, flush=True)
"""


def timed(
    action: Callable[[str, int], object], after: Callable[[str], object], python: str
) -> list[float]:
    """Medians: ms on the clock and of this process's CPU, and the ratio to Python's start."""
    rounds = []
    for number in range(ROUNDS):
        with subprocess.Popen(["sleep", "900"]) as process:
            bare = bare_start(python)[0]
            start, cpu = time.perf_counter(), time.process_time()
            action(f"job{number}", process.pid)
            clock = (time.perf_counter() - start) * 1000
            rounds.append((clock, (time.process_time() - cpu) * 1000, clock / bare))
            process.kill()
        after(f"job{number}")
    return [statistics.median(column) for column in zip(*rounds)]


def grants(version: int, home: Path, parent: str) -> None:
    keywords = gpu_node(home, parent, 8, STRICT)
    node = cgdev.Node(**keywords)
    start = "import sys; from cgdev.cli import main; sys.exit(main())"
    python = clean_python(home / "venv")
    command = [python, "-c", start, *options(keywords), "grant", "--gpus=2"]

    def by_command(job: str, pid: int) -> None:
        subprocess.run([*command, job, f"--pid={pid}"], check=True, stdout=subprocess.DEVNULL)

    def by_library(job: str, pid: int) -> None:
        with node.grant(job, gpus=2) as granted:
            granted.join(pid)

    ours, _, ratio = timed(by_command, node.release, python)
    print(f"v{version}  cgdev grant --pid              {ours:6.1f} ms  {ratio:.2f} Python starts")
    if version == 1 and shutil.which("cgset"):
        with node.grant("rules", gpus=2) as job:
            rules = Path(job.cgroup or "", "devices.list").read_text().splitlines()
        name = parent.removeprefix(mounts.containing(parent).mount_point)

        def by_libcgroup(job: str, pid: int) -> None:
            settings = ["devices.deny=a", *(f"devices.allow={rule}" for rule in rules)]
            subprocess.run(["cgcreate", "-g", f"devices:{name}/{job}"], check=True)
            # Given several rules at once, cgset applies only the first.
            for setting in settings:
                subprocess.run(["cgset", "-r", setting, f"{name}/{job}"], check=True)
            subprocess.run(["cgclassify", "-g", f"devices:{name}/{job}", str(pid)], check=True)

        theirs = timed(by_libcgroup, lambda job: os.rmdir(f"{parent}/{job}"), python)[0]
        label = f"cgroup-tools, {len(rules)} rules"
        print(f"v1  {label:30} {theirs:6.1f} ms  ratio {ours / theirs:.2f}")
    clock, used, _ = timed(by_library, node.release, python)
    print(f"v{version}  library: grant, join, release  {clock:6.1f} ms  CPU {used:.1f} ms")


def opens(version: int, home: Path, parent: str) -> None:
    keywords = gpu_node(home, parent, 8)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    free, confined = (subprocess.Popen([sys.executable, "-c", OPENER], **pipes) for _ in range(2))
    with free, confined, cgdev.Node(**keywords).grant("job", devices="gpu0", pid=confined.pid):
        # An open of a node with no driver has the kernel look for a module, which hides the filter.
        gpu = f"{home}/sysroot/dev/nvidia0"
        for label, path in (("open of /dev/null", "/dev/null"), ("access to the job's GPU", gpu)):
            rounds = []
            for _ in range(15):
                pair = []
                for process in (free, confined):
                    print(path, file=process.stdin, flush=True)
                    pair.append(float(process.stdout.readline()))
                rounds.append(pair)
            without, within = (statistics.median(column) for column in zip(*rounds))
            print(f"v{version}  {label:30} {within:6.2f} us  ratio {within / without:.2f}")


if __name__ == "__main__":
    if os.geteuid() != 0:
        sys.exit("this benchmark needs root")
    for (version, measure), home, parent in scratch_cgroups((grants, opens)):
        measure(version, home, parent)
