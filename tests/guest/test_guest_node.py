import pytest

from support import guest

HARDWARE = [
    *("-device", "virtio-gpu-pci") * 2,
    *("-blockdev", "driver=null-co,node-name=disk,size=1048576"),
    *("-device", "nvme,drive=disk,serial=0"),
]
OWNERS = "tests/kernel/test_other_owners.py::"
ALSO_ON_V2 = [
    f"{OWNERS}test_an_ancestors_override_filter_is_not_hidden",
    f"{OWNERS}test_case_8_a_small_memlock_limit_stops_no_job_and_is_not_passed_on_raised",
    "tests/guest/inside_systemd.py",
]


@pytest.mark.guest
def test_on_debians_kernel_with_one_cgroup_version(version):
    agreement = f"tests/kernel/test_agreement.py::test_after_each_update_of_one_cgroup[v{version}]"
    tests = ["tests/guest/inside_node.py", agreement, *ALSO_ON_V2 * (version == 2)]
    assert " passed" in guest.run_tests(version, *tests, qemu=HARDWARE)
