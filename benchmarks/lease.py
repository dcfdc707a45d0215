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

Action, After = Callable[[str, int], object], Callable[[str], object]

TURNS, ROUNDS = 5, 15
STRICT = 'policy = "strict"\nallow = ["c 10:200", "c 10:229", "c 10:232", "c 10:237", "b 7:*"]\n'
OPENER = """
import os, sys, time
for line in sys.stdin:
    path, start = line[:-1], time.thread_time()
    for _ in range(20000):
        os.close(os.open(path, os.O_RDWR)) if path == "/dev/null" else os.access(path, 6)
    print((time.thread_time() - start) / 20000 * 1e6, flush=True)
"""


def timed(action: Action, after: After, before: Callable[[], float]) -> list[tuple[float, ...]]:
    """For each round, ms on the clock and of this process's CPU, and what `before` returned."""
    rounds = []
    for number in range(ROUNDS):
        with subprocess.Popen(["sleep", "900"]) as process:
            beside = before()
            start, cpu = time.perf_counter(), time.process_time()
            action(f"job{number}", process.pid)
            clock = (time.perf_counter() - start) * 1000
            rounds.append((clock, (time.process_time() - cpu) * 1000, beside))
            process.kill()
        after(f"job{number}")
    return rounds


def pause() -> float:
    """After this long with no move into a cgroup, the next one waits for an RCU grace period."""
    time.sleep(0.06)
    return 0


def command(version: int, home: Path, parent: str) -> None:
    keywords = gpu_node(home, parent, 8, STRICT)
    start = "import sys; from cgdev.cli import main; sys.exit(main())"
    python = clean_python(home / "venv")
    words = [python, "-c", start, *options(keywords), "grant", "--gpus=2"]

    def grant(job: str, pid: int) -> None:
        subprocess.run([*words, job, f"--pid={pid}"], check=True, stdout=subprocess.DEVNULL)

    release = cgdev.Node(**keywords).release
    rounds = [r for _ in range(TURNS) for r in timed(grant, release, lambda: bare_start(python)[0])]
    clock = statistics.median(each[0] for each in rounds)
    ratio = statistics.median(each[0] / each[2] for each in rounds)
    print(f"v{version}  cgdev grant --pid              {clock:6.1f} ms  {ratio:.2f} Python starts")


def library(version: int, home: Path, parent: str) -> None:
    """It and cgroup-tools take turns. Only the library's time includes the job's end."""
    node = cgdev.Node(**gpu_node(home, parent, 8, STRICT))

    def by_library(job: str, pid: int) -> None:
        with node.grant(job, gpus=2) as granted:
            granted.join(pid)

    ways: dict[str, tuple[Action, After]] = {"library": (by_library, lambda job: None)}
    if version == 1 and shutil.which("cgset"):
        with node.grant("rules", gpus=2) as job:
            rules = Path(job.cgroup or "", "devices.list").read_text().splitlines()
        name = parent.removeprefix(mounts.containing(parent).mount_point)

        def by_tools(job: str, pid: int) -> None:
            settings = ["devices.deny=a", *(f"devices.allow={rule}" for rule in rules)]
            subprocess.run(["cgcreate", "-g", f"devices:{name}/{job}"], check=True)
            # Given several rules at once, cgset applies only the first.
            for setting in settings:
                subprocess.run(["cgset", "-r", setting, f"{name}/{job}"], check=True)
            subprocess.run(["cgclassify", "-g", f"devices:{name}/{job}", str(pid)], check=True)

        ways[f"tools, {len(rules)} rules"] = by_tools, lambda job: os.rmdir(f"{parent}/{job}")

    for pace, before in (("back to back", lambda: 0), ("after a pause", pause)):
        rounds: dict[str, list[tuple[float, ...]]] = {way: [] for way in ways}
        for _ in range(TURNS):
            for way, steps in ways.items():
                rounds[way] += timed(*steps, before)
        ours, used, _ = map(statistics.median, zip(*rounds["library"]))
        for way, times in rounds.items():
            clock = statistics.median(each[0] for each in times)
            rest = f"CPU {used:.1f} ms" if way == "library" else f"ratio {clock / ours:.2f}"
            print(f"v{version}  {f'{way}, {pace}':30} {clock:6.1f} ms  {rest}")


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
    for (version, measure), home, parent in scratch_cgroups((command, library, opens)):
        measure(version, home, parent)
