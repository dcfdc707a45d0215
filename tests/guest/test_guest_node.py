"""The guard, containers and real drivers, under systemd in one guest for each cgroup version."""

import shutil
import subprocess

import pytest

from support import guest

PROGRAMS = ("systemctl", "sshd", "ssh", "runc", "podman", "dpkg-deb")
HARDWARE = [
    *("-device", "virtio-gpu-pci") * 3,
    *("-blockdev", "driver=null-co,node-name=disk,size=1048576"),
    *("-device", "nvme,drive=disk,serial=0"),
]
OWNERS = "tests/kernel/test_other_owners.py::"
ALSO_ON_V2 = [
    f"{OWNERS}test_an_ancestors_override_filter_is_not_hidden",
    f"{OWNERS}test_a_small_memlock_limit_stops_no_job_and_is_not_passed_on_raised",
    "tests/guest/inside_package.py",
    "tests/diagnose/test_denials.py::test_refused_opens_are_counted_by_device_on_v2_alone[v2]",
]


def inside(version):
    # The guard's first test needs a machine on which cgroup2 has never been mounted.
    files = [f"tests/guest/inside_{name}.py" for name in ("guard", "containers", "node")]
    agreement = f"tests/kernel/test_agreement.py::test_after_each_update_of_one_cgroup[v{version}]"
    return [*files, agreement, *ALSO_ON_V2 * (version == 2)]


@pytest.fixture(scope="module")
def runs(request):
    if not all(map(shutil.which, PROGRAMS)):
        pytest.skip("needs systemd, openssh-server, openssh-client, runc and podman")
    subprocess.run([guest.TESTS.parent / "scripts/deb"], check=True)
    yield from guest.side_by_side(request, inside, HARDWARE, booted=True)


@pytest.mark.guest
def test_on_debians_kernel_with_one_cgroup_version(runs, version):
    assert " passed" in runs[version].result()
