"""Times `cgdev check` on a node of 16 GPUs with 64 jobs and 5,000 processes, and on smaller ones.

    python benchmarks/check.py        as root

The processes are an ordinary user's, with eight descriptors each. A fifth are outside every job.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from rig import gpu_node, options, scratch_cgroups

import cgdev

ROUNDS = 7
# GPUs, jobs and processes.
SIZES = ((4, 16, 1250), (8, 32, 2500), (16, 64, 5000))
SLEEPERS = 'read go; i=0; while [ $((i += 1)) -lt "$0" ]; do sleep 900 & done; echo; exec sleep 900'
OPEN_MORE = "exec 3</dev/null 4</dev/zero 5</etc/passwd 6</etc/group 7</proc/self/stat; "


def start_sleepers(count: int, place: Path | cgdev.Job) -> subprocess.Popen[bytes]:
    command = ["sh", "-c", OPEN_MORE + SLEEPERS, str(count)]
    shell = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, user=4242)
    if isinstance(place, Path):
        (place / "cgroup.procs").write_text(str(shell.pid))
    else:
        place.join(shell.pid)
    assert shell.stdin and shell.stdout
    shell.stdin.close()
    shell.stdout.readline()
    shell.stdout.close()
    return shell


def measure(home: Path, parent: str, gpus: int, jobs: int, processes: int) -> float:
    keywords = gpu_node(home, parent, gpus)
    node, each = cgdev.Node(**keywords), processes * 4 // 5 // jobs
    for number in range(jobs):
        start_sleepers(each, node.grant(str(number), gpus=int(number < gpus), user="4242"))
    start_sleepers(processes - each * jobs, Path(parent))
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        said = subprocess.check_output([sys.executable, "-m", "cgdev", *options(keywords), "check"])
        times.append(time.perf_counter() - start)
        assert said.startswith(f"ok: {gpus} GPUs; ".encode()), said
    return statistics.median(times)


def main() -> None:
    print("cgroup  GPUs  jobs  processes    seconds  ratio")
    smallest = {}
    for (version, size), home, parent in scratch_cgroups(SIZES):
        seconds = measure(home, parent, *size)
        ratio = seconds / smallest.setdefault(version, seconds)
        print(
            f"v{version}      {size[0]:4}  {size[1]:4}  {size[2]:9}  {seconds:9.2f}  {ratio:5.2f}"
        )


if __name__ == "__main__":
    if os.geteuid() != 0:
        sys.exit("this benchmark needs root")
    main()
