"""Debian's Slurm in two guests, one for each cgroup version. The tests are in inside_slurm.py."""

import shutil
from pathlib import Path

import pytest

from support import guest

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "cc", "setpriv")
# The tests share a cluster, so after one failure the rest would only wait in vain.
INSIDE = ("--exitfirst", "tests/guest/inside_slurm.py")


@pytest.fixture(scope="module")
def runs(request):
    """Starts the guests that are selected, side by side."""
    missing = [program for program in PROGRAMS if not shutil.which(program)]
    if missing or not Path("/usr/include/slurm/spank.h").exists():
        pytest.skip("needs munge, slurmctld, slurmd, slurm-client, libslurm-dev and a C compiler")
    yield from guest.side_by_side(request, lambda version: INSIDE)


@pytest.mark.guest
def test_real_slurm(runs, version):
    assert " passed" in runs[version].result()
