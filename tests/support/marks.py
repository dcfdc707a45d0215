"""Marks that several files use."""

import pytest

only_v1 = pytest.mark.parametrize("version", [1], ids=["v1"])
# Also for a test that needs a cgroup, but does not depend on its version.
only_v2 = pytest.mark.parametrize("version", [2], ids=["v2"])
