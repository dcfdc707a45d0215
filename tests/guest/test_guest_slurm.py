"""Debian's Slurm in two guests, one for each cgroup version. The tests are in inside_slurm*."""

import shutil

import pytest

from support import guest
from support.marks import IS_FULL
from support.tools import need_compiler

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "cc", "setpriv")
FILES = [f"tests/guest/inside_slurm{name}.py" for name in ("", "_alone", "_faults")]
# These depend on the cgroup version. To halve the time, each of the others usually runs on one.
ON_BOTH = "two_jobs_get or cannot_be_confined or own_constraint"
ON_V2 = "inside_slurm_alone or inside_slurm_faults"


def inside(version):
    chosen = f"{ON_BOTH} or {'not' * (version == 1)} ({ON_V2})"
    # The tests share a cluster, so after one failure the rest would only wait in vain.
    return ["--exitfirst", "--durations=0", *FILES, *(() if IS_FULL else ("-k", chosen))]


@pytest.fixture(scope="module")
def runs(request):
    """Starts the guests that are selected, side by side."""
    if not all(map(shutil.which, PROGRAMS)):
        pytest.skip("needs munge, slurmctld, slurmd and slurm-client")
    need_compiler("slurm/spank.h")
    yield from guest.side_by_side(request, inside)


@pytest.mark.guest
def test_real_slurm(runs, version):
    print(output := runs[version].result())
    assert " passed" in output
