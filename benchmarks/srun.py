"""Times `srun -n 8 true` with and without the plugin, under real Slurm in the tests' QEMU guest.

    python benchmarks/srun.py        as root, with the packages of .ci/run

The step runs in a job of 2 GPUs that has begun. The two ways take turns, with a restart of slurmd
between them. The guest has one emulated core, so only the ratio says anything of a real node.
"""

import statistics
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path += [str(TESTS / name) for name in ("", "guest", "slurm")]

from slurm_cluster import HOME, HOST, Cluster  # noqa: E402

from support import guest, slurm_release  # noqa: E402

TURNS, STEPS = 2, 7
LAYOUT = {
    "nodes": ["n1"],
    "slurm": f"GresTypes=gpu\nNodeName=n1 {HOST} CPUs=8 Gres=gpu:4",
    "gres": "Name=gpu File=/dev/nvidia[0-3]\n",
}
SCRIPT = f"for n in $(seq {STEPS}); do bash -c 'TIMEFORMAT=%R; time srun -n 8 true' 2>> times; done"


def measure() -> None:
    slurm = Cluster().use(LAYOUT)
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for plugin in (False, True) * TURNS:
        slurm.configure({**LAYOUT, "plugin": plugin})
        slurm.restart("n1")
        slurm.alice("sbatch", "--wait", "-n8", "--gres=gpu:2", f"--wrap={SCRIPT}")
        # The first is slow while the emulator translates the programs.
        seconds[plugin] += map(float, (HOME / "times").read_text().split()[1:])
        (HOME / "times").unlink()
    slurm.stop()
    alone, ours = map(statistics.median, seconds.values())
    print(f"v{slurm.version}  alone {alone:.2f} s  plugin {ours:.2f} s  ratio {ours / alone:.2f}")


if __name__ == "__main__":
    if guest.MARKER.exists():
        measure()
        sys.exit()
    for version in (1, 2):
        command = [sys.executable, Path(__file__).resolve()]
        status, output = guest.run(version, command, setup=slurm_release.mounts())
        print(output, end="", flush=True)
        if status != 0:
            sys.exit("the guest failed")
