"""Cards are lost, and drivers reload or fail, while jobs hold leases. No node gets two owners."""

import pytest

import cgdev
from support import families

NVIDIA = {"nvidiactl", "nvidia-uvm"}
pytestmark = pytest.mark.filterwarnings("ignore::cgdev.CgdevWarning")


def renumber(machine, address, old, new):
    families.edit_information(machine, address, f"Minor: \t {old}", f"Minor: \t {new}")


def drop_row(machine, start):
    for table in machine.root.glob("sys/devices/*/*/devdrv_sysfs_bdf_to_devid"):
        rows = table.read_text().splitlines()
        table.write_text("\n".join(row for row in rows if row.split()[:2] != start))


def owners(kernel):
    return [(device.name, device.state, device.jobs) for device in kernel.node.devices()]


def test_a_duos_second_chip_keeps_its_name_and_owner_when_the_first_goes(kernel):
    kernel.empty_machine().ascend_npus(["0000:01:00.0"] * 2, "d500", subdevice=0x0110)
    kernel.start("a", devices="npu1")
    drop_row(kernel.machine, ["01:00.0", "0"])
    assert owners(kernel) == [("npu0", "unusable", ()), ("npu1", "leased", ("a",))]


def test_a_lost_cards_row_does_not_pass_to_its_twin_in_another_domain(kernel):
    kernel.empty_machine().ascend_npus(["0000:01:00.0", "0001:01:00.0"])
    kernel.start("a", devices="npu1")
    families.unplug(kernel.machine, "0000:01:00.0")
    assert owners(kernel) == [("npu0", "missing", ()), ("npu1", "leased", ("a",))]


def test_a_card_that_takes_over_a_jobs_minor_waits_for_that_job(kernel):
    job = kernel.start("a", devices="gpu1")
    families.unplug(kernel.machine, "0000:3b:00.0")
    renumber(kernel.machine, "0000:18:00.0", 2, 0)
    with pytest.raises(cgdev.BusyError, match="job a was given /dev/nvidia0 when it was gpu1"):
        kernel.node.grant("b", devices="gpu0")
    kernel.node.grant("a", devices="gpu1")
    assert job.opens(kernel.machine) == NVIDIA
    assert kernel.start("b", devices="gpu0").opens(kernel.machine) == {"nvidia0", *NVIDIA}


def test_a_jobs_first_process_gets_the_numbers_of_the_moment(kernel):
    task = kernel.prober()
    (kernel.parent / "cgroup.procs").write_text(str(task.pid))
    scratch_parent, kernel.parent = kernel.parent, None
    kernel.node.grant("a", devices="gpu0")
    renumber(kernel.machine, "0000:18:00.0", 2, 0)
    renumber(kernel.machine, "0000:3b:00.0", 0, 2)
    kernel.cgdev("join", "a", "--pid", task.pid, "--cgroup-parent", scratch_parent)
    assert task.opens(kernel.machine) == {"nvidia0", *NVIDIA}


def test_a_repeat_while_the_provider_fails_takes_nothing_away(kernel):
    job = kernel.start("a", npus=1)
    before = job.opens(kernel.machine)
    for table in kernel.machine.root.rglob("*bdf_to_devid"):
        table.write_text("nonsense")
    kernel.node.grant("a", npus=1)
    assert job.opens(kernel.machine) == before > {"davinci0"}


def test_the_sites_list_does_not_open_the_node_of_a_missing_card(kernel):
    kernel.configure('allow = ["/dev/nvidia*"]')
    families.unplug(kernel.machine, "0000:3b:00.0")
    assert kernel.start("a").opens(kernel.machine) == NVIDIA


def swap_minors(machine):
    renumber(machine, "0000:18:00.0", 2, 0)
    renumber(machine, "0000:3b:00.0", 0, 2)


def test_one_repair_follows_two_jobs_whose_minors_are_swapped(kernel):
    jobs = [kernel.start(name, devices=f"gpu{n}") for n, name in enumerate("ab")]
    swap_minors(kernel.machine)
    assert kernel.findings() == [("fault", "filter-outdated", None)] * 2
    assert kernel.findings("--repair") == []
    assert [job.opens(kernel.machine) - NVIDIA for job in jobs] == [{"nvidia0"}, {"nvidia2"}]


def test_check_names_a_job_that_its_owners_v1_cgroup_keeps_from_its_gpu(kernel):
    task, own = kernel.prober(), kernel.parent / "own"
    own.mkdir()
    kernel.node.grant("a", devices="gpu0").confine(own)
    (own / "cgroup.procs").write_text(str(task.pid))
    swap_minors(kernel.machine)
    kernel.node.check(repair=True)
    named = [finding.job for finding in kernel.node.check() if finding.severity != "ok"]
    expected = (set(), ["a"]) if kernel.version == 1 else ({"nvidia0"}, [])
    assert (task.opens(kernel.machine) - NVIDIA, named) == expected
