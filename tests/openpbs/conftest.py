import pytest
from pbs_host import Host

from cgdev.cgroups import mounts
from support.bench import Bench
from support.scratch import scratch_cgroup


@pytest.fixture
def make_host(open_path):
    """Hosts that share a scratch cgroup, and have a machine and a ledger each."""
    hosts = []

    def make(name, cgroup, version, prepare=None):
        (open_path / name).mkdir()
        (open_path / name).chmod(0o755)
        bench = Bench(open_path / name, cgroup, version)
        hosts.append(Host(bench, name, prepare(bench) if prepare else None))
        return hosts[-1]

    yield make
    for host in hosts:
        host.close()
        host.bench.close()


@pytest.fixture
def host(make_host, cgroup, version):
    """Once on v1 and once on v2."""
    return make_host("n1", cgroup, version)


@pytest.fixture
def usual_cgroup():
    """A scratch cgroup of the version that cgdev picks here, for what does not depend on that."""
    version = mounts.for_jobs(None).version
    with scratch_cgroup(version) as path:
        yield path, version


@pytest.fixture
def any_host(make_host, usual_cgroup):
    return make_host("n1", *usual_cgroup)
