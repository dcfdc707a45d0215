"""The guard, containers and real drivers, under systemd in one guest for each cgroup version."""

import shutil
import subprocess

import pytest

from support import guest

PROGRAMS = ("systemctl", "sshd", "ssh", "runc", "podman", "dpkg-deb", "nft", "ibv_rc_pingpong")
HARDWARE = [
    # Two of the three cards for VFIO are behind a bridge, and so in one IOMMU group.
    *("-device", "intel-iommu,intremap=off", "-device", "edu"),
    *("-device", "pcie-pci-bridge,id=bridge"),
    *("-device", "edu,bus=bridge,addr=1", "-device", "edu,bus=bridge,addr=2"),
    # For soft-RoCE, two network cards on a hub that leads nowhere.
    *("-netdev", "hubport,id=a,hubid=0", "-device", "e1000,netdev=a,romfile="),
    *("-netdev", "hubport,id=b,hubid=0", "-device", "e1000,netdev=b,romfile="),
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
    # The adapters that this makes stay, so it is last.
    return [*files, agreement, *ALSO_ON_V2 * (version == 2), "tests/guest/inside_drivers.py"]


@pytest.fixture(scope="module")
def runs(request):
    if not all(map(shutil.which, (*PROGRAMS, guest.UCX_PERFTEST))):
        pytest.skip("needs systemd, OpenSSH, runc, podman, nftables, ibverbs-utils and UCX")
    subprocess.run([guest.TESTS.parent / "scripts/deb"], check=True)
    yield from guest.side_by_side(request, inside, HARDWARE, booted=True)


@pytest.mark.guest
def test_on_debians_kernel_with_one_cgroup_version(runs, version):
    assert " passed" in runs[version].result()
