import pytest
from torque_rig import Mom

from support.bench import Bench
from support.scratch import own_cgroup, scratch_cgroup


@pytest.fixture
def mom(kernel, request):
    """A node with its join service, once on v1 and once on v2."""
    node = Mom(kernel, "nodea", kernel.parent, own_cgroups=getattr(request, "param", False))
    try:
        yield node.serve()
    finally:
        node.close()


@pytest.fixture
def any_cgroup():
    """For what does not depend on the version: the one that this machine's jobs would use."""
    version = 1 if own_cgroup(1) else 2
    with scratch_cgroup(version) as path:
        yield path, version


@pytest.fixture
def new_mom(open_path, any_cgroup):
    """Makes a node with no service yet. `build` fills its machine, in place of the sample."""
    made = []

    def make(name="nodea", build=None, cgroup_parent=True):
        cgroup, version = any_cgroup
        bench = Bench(open_path, cgroup if cgroup_parent else None, version)
        if build:
            build(bench.empty_machine())
        made.append(Mom(bench, name, cgroup))
        return made[-1]

    yield make
    for node in made:
        node.close()


@pytest.fixture
def one_mom(new_mom):
    return new_mom().serve()
