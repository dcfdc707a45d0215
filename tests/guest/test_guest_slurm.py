"""Debian's Slurm in two guests, one for each cgroup version. The tests are in inside_slurm.py."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import guest

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "cc", "setpriv")
# The tests share a cluster, so after one failure the rest would only wait in vain.
INSIDE = ("--exitfirst", "tests/guest/inside_slurm.py")
# Side by side, each guest has one core. A second emulated CPU would only spin for the first.
ONE_CPU = ("-smp", "1")


@pytest.fixture(scope="module")
def runs(request):
    """Starts the guests that are selected, side by side."""
    missing = [program for program in PROGRAMS if not shutil.which(program)]
    if missing or not Path("/usr/include/slurm/spank.h").exists():
        pytest.skip("needs munge, slurmctld, slurmd, slurm-client, libslurm-dev and a C compiler")
    selected = [item for item in request.session.items if item.path == request.path]
    with ThreadPoolExecutor() as pool:
        yield {
            version: pool.submit(guest.run_tests, version, *INSIDE, seconds=3600, qemu=ONE_CPU)
            for version in (item.callspec.params["version"] for item in selected)
        }


@pytest.mark.guest
def test_real_slurm(runs, version):
    assert " passed" in runs[version].result()
