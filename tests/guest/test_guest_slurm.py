"""Debian's Slurm in two guests, one for each cgroup version. The tests are in inside_slurm*."""

import shutil

import pytest

from support import guest
from support.tools import need_compiler

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "cc", "setpriv")
# The tests share a cluster, so after one failure the rest would only wait in vain.
INSIDE = ("--exitfirst", "tests/guest/inside_slurm.py", "tests/guest/inside_slurm_alone.py")


@pytest.fixture(scope="module")
def runs(request):
    """Starts the guests that are selected, side by side."""
    if not all(map(shutil.which, PROGRAMS)):
        pytest.skip("needs munge, slurmctld, slurmd and slurm-client")
    need_compiler("slurm/spank.h")
    yield from guest.side_by_side(request, lambda version: INSIDE)


@pytest.mark.guest
def test_real_slurm(runs, version):
    assert " passed" in runs[version].result()
