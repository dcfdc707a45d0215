import compileall
import os
import pwd
import re
import select
import shutil
import signal
import socket
import tempfile
import warnings
from pathlib import Path

import pytest

import cgdev.system.syslog
from cgdev.hardware.providers.ascend import dcmi
from cgdev.hardware.sysroot import Sysroot
from cgdev.state import lock
from cgdev.system import files, programs

pytest.register_assert_rewrite("support")

from support.bench import Bench  # noqa: E402
from support.scratch import scratch_cgroup  # noqa: E402

SAMPLES = Path(os.environ.get("CGDEV_SAMPLES", Path(__file__).parents[2] / "shared/samples"))


def pytest_configure():
    # Under PYTHONDONTWRITEBYTECODE, each command that a test runs would compile the package again.
    compileall.compile_dir(Path(cgdev.__file__).parent, quiet=2)
    # A run in the background, or under nohup, ignores these, and so would each job it starts.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Outside the kernel's own tests, a case on cgroup v1 is slow if v2 has the same one."""
    ids = {item.nodeid for item in items}
    for item in items:
        twin = re.sub(r"(?<=[\[-])v1(?=[\]-])", "v2", item.nodeid)
        if item.path.parent.name != "kernel" and twin != item.nodeid and twin in ids:
            item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Where every level must run, as in CI, a skip is a failure. A clone has no samples, though."""
    report = yield
    lacks_samples = "samples" in item.fixturenames and not SAMPLES.is_dir()
    if report.skipped and os.environ.get("CGDEV_NO_SKIPS") and not lacks_samples:
        report.outcome = "failed"
        report.longrepr = f"CGDEV_NO_SKIPS is set, but the test wants to skip: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def forget_the_boot():
    """On a fake file system it is another."""
    files.boot_id.cache_clear()
    yield
    files.boot_id.cache_clear()


@pytest.fixture(autouse=True)
def nothing_slow_under_the_lock(monkeypatch):
    """Whatever a test has the library do, it looks no user up and runs nothing with the lock."""
    offences = []

    def watch(owner, name):
        def watched(*arguments, real=getattr(owner, name), **keywords):  # noqa: B008
            if lock.is_held():
                offences.append(name)
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, name, watched)

    for name in ("getpwnam", "getpwuid"):
        watch(pwd, name)
    for owner, name in ((programs, "run"), (Sysroot, "ask"), (dcmi, "ask"), (warnings, "warn")):
        watch(owner, name)
    yield
    assert offences == []


@pytest.fixture(scope="session")
def samples():
    """Captures of real machines. They belong to their sources, and are not in the repository."""
    if not SAMPLES.is_dir():
        pytest.skip(f"no samples at {SAMPLES}; set CGDEV_SAMPLES")
    return SAMPLES


@pytest.fixture
def open_path():
    """As tmp_path, but other users can enter it."""
    path = Path(tempfile.mkdtemp(prefix="cgdev-test-"))
    path.chmod(0o755)
    yield path
    shutil.rmtree(path)


@pytest.fixture
def syslog(open_path, monkeypatch):
    """A function that returns the lines which this process and its forks have logged so far."""
    lines = []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        server.bind(str(open_path / "syslog"))
        monkeypatch.setattr(cgdev.system.syslog, "SOCKET", str(open_path / "syslog"))

        def logged():
            while select.select([server], [], [], 0)[0]:
                lines.append(server.recv(4096).decode().partition(": ")[2])
            return lines

        yield logged


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def version(request):
    return request.param


@pytest.fixture
def cgroup(version):
    """A scratch cgroup. Whatever is in it afterwards is killed, and it is removed."""
    with scratch_cgroup(version) as path:
        yield path


@pytest.fixture
def bench(open_path):
    """A stand-in machine to list and plan on."""
    bench = Bench(open_path)
    yield bench
    bench.close()


@pytest.fixture
def root_bench(bench):
    """The same, where the test needs device nodes or the record, which only root can make."""
    if os.geteuid() != 0:
        pytest.skip("needs root")
    return bench


@pytest.fixture
def kernel(open_path, cgroup, version):
    """A stand-in machine whose jobs the real kernel confines, once on v1 and once on v2."""
    bench = Bench(open_path, cgroup, version)
    yield bench
    bench.close()
