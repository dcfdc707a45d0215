"""Marks that several files use."""

import os

import pytest

from support.scratch import own_cgroup

# The usual sizes keep all levels within half an hour on two cores.
IS_FULL = bool(os.environ.get("CGDEV_FULL"))

only_v1 = pytest.mark.parametrize("version", [1], ids=["v1"])
# Also for a test that needs a cgroup, but does not depend on its version.
only_v2 = pytest.mark.parametrize("version", [2], ids=["v2"])

# For a test in which cgdev itself chooses the hierarchy.
only_usual = pytest.mark.parametrize("version", [1 if own_cgroup(1) else 2], ids="v{}".format)
