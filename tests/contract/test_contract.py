"""What holds under every scheduler, with the real kernel as the judge."""

import json
import re
from pathlib import Path

import pytest
import scheduler_rigs

from support import families

EVERY_GPU = {f"nvidia{minor}" for minor in range(4)}
AUDIT = 'mode = "audit"\n'
TYPO = "polcy = 1\n"
RDMA = {"CGDEV_RDMA": "1"}


OTHERS = [pytest.param(name, marks=pytest.mark.slow) for name in ("TorqueWithCgroups", "Fourth")]


@pytest.fixture(params=["Slurm", "Torque", "OpenPbs", *OTHERS])
def make_rig(request, kernel):
    rigs = []

    def make():
        rigs.append(getattr(scheduler_rigs, request.param)(kernel))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()


@pytest.fixture
def rig(make_rig):
    return make_rig()


def assert_confined(rig, job, **own):
    """A new process of a job with one GPU can open that one alone, and calls it 0."""
    seen = rig.step(job, **own)
    assert seen is not None, rig.log
    assert (seen.gpus, len(seen.gpus)) == (rig.leases()[job], 1)
    assert seen.env["CUDA_VISIBLE_DEVICES"] == "0"
    return seen


def test_two_jobs_get_a_gpu_each_and_give_it_back(rig):
    assert rig.begin("7", [3]) and rig.begin("8", [1])
    assert assert_confined(rig, "7").gpus != assert_confined(rig, "8").gpus
    rig.end("7"), rig.end("8")
    assert rig.leases() == {}


@pytest.mark.slow
def test_a_confined_job_stays_as_it_was_when_the_mode_turns_to_audit(rig):
    assert rig.begin("6", [0]) and rig.begin("7", [3])
    rig.configure(AUDIT)
    assert_confined(rig, "7")
    assert_confined(rig, "7", **RDMA)
    (rig.bench.state / "leases.json").write_text("{")
    assert rig.step("7") is None


@pytest.mark.slow
def test_an_audited_job_stays_so_when_the_mode_turns_to_enforce(rig):
    rig.configure(AUDIT)
    assert rig.begin("7", [3])
    assert rig.begin("8", list(range(9)))  # No lease can be had for this.
    assert "mode=audit lets job=8" in rig.log
    rig.configure("")
    assert rig.step("7").gpus == rig.step("8").gpus == EVERY_GPU
    (rig.bench.state / "leases.json").write_text("{")
    assert rig.step("7").gpus == EVERY_GPU


@pytest.mark.parametrize("edit", ["typo", "other settings", "untrusted"])
def test_a_running_job_goes_by_its_lease_whatever_becomes_of_the_config(rig, edit):
    families.adapter(rig.bench.machine, "0000:10:00.0", "mlx5_0", 0)
    rig.configure('[rdma.env]\nFABRIC = "old"')
    assert rig.begin("7", [3])
    for kept in rig.bench.state.glob("last-config*"):
        kept.unlink()
    others = '[nvidia]\nvisible_devices = "uuid"\n[rdma.env]\nFABRIC = "new"'
    rig.configure(others if edit == "other settings" else TYPO)
    if edit == "untrusted":
        rig.bench.config.chmod(0o666)
    assert "FABRIC" not in assert_confined(rig, "7").env
    env = assert_confined(rig, "7", **RDMA).env
    assert (env["FABRIC"], env["UCX_NET_DEVICES"]) == ("old", "mlx5_0:1")
    rig.end("7")
    assert rig.leases() == {}


def test_after_a_typo_new_jobs_start_by_the_last_valid_config(rig):
    rig.configure('[rdma]\nenable = true\n[rdma.env]\nFABRIC = "valid"')
    assert rig.begin("7", [3])
    rig.configure(AUDIT + TYPO)
    assert rig.begin("8", [1])
    assert "using the last valid config" in rig.log and "'polcy'" in rig.log
    assert assert_confined(rig, "8").env["FABRIC"] == "valid"


def test_a_typo_with_nothing_to_fall_back_on_starts_no_job(rig):
    rig.configure(AUDIT + TYPO)
    assert not rig.begin("7", [3])
    assert "'polcy'" in rig.log and rig.leases() == {}


@pytest.mark.slow
def test_a_requeued_job_gets_what_it_asks_now(rig):
    assert rig.begin("7", [0, 1, 2])
    assert len(rig.step("7").gpus) == 3
    rig.kill("7")
    assert rig.begin("7", [3])
    assert_confined(rig, "7")


@pytest.mark.slow
def test_a_requeued_job_begins_in_the_mode_of_the_day(rig):
    rig.configure(AUDIT)
    assert rig.begin("7", [3])
    rig.kill("7")
    rig.configure("")
    assert rig.begin("7", [3])
    assert_confined(rig, "7")


def test_a_requeued_job_does_not_inherit_audit_mode_past_a_broken_config(rig):
    rig.configure(AUDIT)
    assert rig.begin("7", [3])
    rig.kill("7")
    rig.configure(TYPO)
    assert not rig.begin("7", [3])


@pytest.mark.slow
def test_a_job_whose_epilogue_is_lost_does_not_keep_its_devices(rig):
    assert rig.begin("7", [0, 1, 2, 3])
    assert rig.step("7").gpus == EVERY_GPU
    rig.kill("7"), rig.forget("7")
    assert rig.begin("8", [3])
    assert list(rig.leases()) == ["8"]
    assert_confined(rig, "8")


@pytest.mark.slow
def test_another_owners_lease_of_the_same_id_is_neither_taken_over_nor_ended(rig):
    assert rig.begin("7", [3])
    (lease,) = json.loads((rig.bench.state / "leases.json").read_text())["leases"]
    rig.end("7")
    # The very request that the scheduler will make.
    theirs = rig.bench.start("7", user="nobody", **lease["request"])
    assert not rig.begin("7", [3])
    assert "already has a different lease" in rig.log or "leased to job 7" in rig.log
    assert rig.step("7") is None
    rig.end("7")
    assert list(rig.leases()) == ["7"] and theirs.process.poll() is None


def test_a_job_from_before_the_install_goes_on_with_its_gpu(rig):
    rig.before_install("7", [3])
    assert "nvidia3" in rig.step("7").gpus
    rig.end("7")
    assert rig.leases() == {}


@pytest.mark.slow
def test_on_a_node_with_no_accelerators_a_job_needs_no_lease_whatever_is_edited(kernel, make_rig):
    families.adapter(kernel.empty_machine(), "0000:10:00.0", "mlx5_0", 0)
    rig = make_rig()
    if isinstance(rig, scheduler_rigs.Slurm):
        rig.node.needs_restart = False  # slurmd would wait for the GPUs of its gres.conf.
    assert rig.begin("7", [])
    assert rig.step("7", **RDMA).env["UCX_NET_DEVICES"] == "mlx5_0:1"
    rig.configure('policy = "strict"')
    assert rig.step("7") is not None
    assert rig.leases() == {}
    rig.end("7")


def test_ucx_tls_is_left_out_for_a_process_that_chooses_an_adapter_it_cannot_drive(rig):
    families.adapter(rig.bench.machine, "0000:10:00.0", "mlx5_0", 0)
    families.adapter(rig.bench.machine, "0000:11:00.0", "irdma0", 1, driver="ice", state="1: DOWN")
    assert rig.begin("7", [])
    for own, transports in {"mlx5_0:1": "rc_x,sm,self", "mlx5_0:1,irdma0:1": None}.items():
        assert rig.step("7", UCX_NET_DEVICES=own, **RDMA).env.get("UCX_TLS") == transports


def test_an_owner_is_told_when_cgdev_rdma_gives_no_adapter(rig):
    families.adapter(rig.bench.machine, "0000:10:00.0", "mlx5_0", 0)
    rig.configure("[rdma]\nexclusive = true")
    assert rig.begin("7", [3])
    assert "no adapter" not in rig.step("7").said
    assert "CGDEV_RDMA=1 gives no adapter" in rig.step("7", **RDMA).said


@pytest.mark.parametrize("make_rig", ["Slurm", "Torque", "OpenPbs"], indirect=True)
def test_a_node_that_can_start_no_job_is_taken_out_with_the_cause_and_comes_back(rig):
    rig.configure(TYPO)
    assert not rig.begin("7", [3])
    rig.time_passes()
    assert re.search(r"(DRAIN|offline)\|cgdev: job 7: .*'polcy'", rig.node_state())
    rig.configure("")
    rig.time_passes()
    assert rig.node_state() in ("IDLE|", "free|")


def test_a_user_whom_the_node_cannot_look_up_needs_a_uid_from_the_scheduler(rig):
    tells_uid = isinstance(rig, scheduler_rigs.Slurm)
    assert rig.begin("7", [3], user="no-such-user") == tells_uid
    assert ("cannot look up the user 'no-such-user'" in rig.log) != tells_uid


def test_the_fourth_scheduler_takes_under_100_lines():
    assert len(Path(__file__).with_name("fourth_scheduler.py").read_text().splitlines()) < 100


@pytest.mark.slow
@pytest.mark.parametrize("version", [2], ids=["v2"])
@pytest.mark.parametrize("is_damaged_at_its_end", [False, True])
def test_an_audited_job_that_got_no_lease_is_named_until_it_ends(rig, is_damaged_at_its_end):
    rig.configure(AUDIT)
    rig.bench.node.grant("other", gpus=4)
    assert rig.begin("7", [3]) and "7" not in rig.leases()
    rig.bench.node.release("other")
    rig.configure("")

    def named():
        return [finding.job for finding in rig.bench.node.check() if finding.cause == "audited-job"]

    assert named() == ["7"]
    if is_damaged_at_its_end:
        (rig.bench.state / "leases.json").write_text("damaged")
    rig.end("7")
    rig.bench.node.check(repair=True)
    assert named() == []
