"""`cgdev explain` and `cgdev env`, for the ticket that says "my job cannot see its GPU"."""

import json
import os
import re
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import cgdev
from cgdev.cli import main
from cgdev.context import Context
from cgdev.jobs import grant
from cgdev.jobs.draft import GrantOptions
from cgdev.model.devices import Request
from support import families, filters, openable, scratch
from support.marks import only_v1, only_v2

pytestmark = openable.ALONE

ALICE = 4242


def as_alice(kernel, *words, job=None, status=0, **variables):
    """The command's output in a child of Alice's. It is forked, as she may not reach the code."""
    options = kernel.options
    with scratch.as_user(0):
        pass
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            if job:
                job.join(os.getpid())
            os.environ.update(variables)
            os.setgroups([])
            os.setresgid(ALICE, ALICE, ALICE)
            os.setresuid(ALICE, ALICE, ALICE)
            sys.stdout = sys.stderr = os.fdopen(writer, "w")
            os._exit(main([*options, *words]))
        finally:
            os._exit(99)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        shown = pipe.read()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status, shown
    return shown


def verdicts(findings):
    return [(finding.cause, finding.message) for finding in findings if finding.severity != "ok"]


def test_a_user_runs_it_inside_their_job_with_no_argument(kernel):
    job = kernel.node.grant("7", devices="gpu0,gpu1", user=str(ALICE))
    shown = as_alice(kernel, "explain", job=job, CUDA_VISIBLE_DEVICES="0,1")
    assert shown.splitlines() == [
        "ok: job 7 has gpu0, gpu1, and can open them",
        "ok: it is denied every other accelerator",
        "ok: CUDA_VISIBLE_DEVICES=0,1",
    ]
    assert "not leased to job 7" in as_alice(kernel, "explain", "gpu2", job=job, status=1)
    steps = json.loads(as_alice(kernel, "explain", "--json", job=job))["findings"]
    assert [step["cause"] for step in steps].count("device") == 2
    assert "only root" in as_alice(kernel, "explain", "--pid=1", status=77)
    assert "is in no job" in as_alice(kernel, "explain")


@only_v2
@pytest.mark.parametrize(
    ("scheduler", "option"),
    [
        (None, "--gpus 1"),
        ("slurm", "--gres=gpu:1"),
        ("torque", "-l nodes=1:gpus=1"),
        ("openpbs", "-l select=1:ngpus=1"),
    ],
)
def test_a_job_that_forgot_to_ask_is_told_how(kernel, scheduler, option):
    options = GrantOptions(str(ALICE), ALICE, scheduler=scheduler)
    grant.grant(Context(**kernel.keywords), "7", Request(), options)
    first, *_ = as_alice(kernel, "explain", job=kernel.node.job("7")).splitlines()
    assert f"job 7 asked for no GPU or NPU on this node; to get one, ask with {option} or " in first


def test_the_owner_asks_from_a_login(kernel):
    kernel.start("102.server", ALICE, devices="gpu0,gpu1")
    kernel.start("103.server", ALICE + 1, devices="gpu2")
    first, last = as_alice(kernel, "explain", "102").splitlines()
    assert first == "ok: job 102.server has gpu0, gpu1"
    assert last.startswith("warning: from outside the job, only root can try its filter")
    assert "(job 103.server has it)" in as_alice(kernel, "explain", "102", "gpu2", status=1)
    assert "another user's" in as_alice(kernel, "explain", "103", status=77)
    (kernel.machine.root / "dev/nvidia0").chmod(0o600)
    assert as_alice(kernel, "explain", "102", status=1).startswith("fault: the file mode of")


@only_v2
def test_nothing_is_said_to_open_that_the_jobs_filter_has_not_let_through(kernel):
    kernel.configure('policy = "strict"')
    os.mknod(kernel.machine.root / "dev/disk", stat.S_IFBLK, os.makedev(240, 0))
    (kernel.machine.root / "dev/disk").chmod(0o666)
    kernel.start("7", ALICE)
    assert "by the filter of job 7" in as_alice(kernel, "explain", "7", "/dev/disk", status=1)
    node = cgdev.Node(**{**kernel.keywords, "cgroup_parent": None})
    node.grant("8", gpus=1)
    assert kernel.cgdev("explain", "8").stdout.splitlines() == [
        "ok: job 8 has gpu0",
        "ok: cgdev has confined no cgroup of the job that is there now",
    ]


@only_v2
def test_many_denials_take_one_line_and_an_ordinary_file_comes_first(kernel):
    kernel.configure('policy = "strict"')
    kernel.machine.node("tool", 63, 1)
    task = kernel.start("7", devices="gpu0")
    task.opens(kernel.machine)
    shown = kernel.cgdev("explain", "7").stdout.splitlines()
    assert shown[0] == "ok: job 7 has gpu0, and can open it" and len(shown) <= 4
    assert "nvidia" not in shown[-1] and shown[-1].endswith(" and 7 more")


@only_v2
def test_jobs_shows_one_job_and_list_marks_the_callers_devices(kernel):
    job = kernel.node.grant("102.server", devices="gpu1,npu0", user=str(ALICE))
    kernel.node.grant("1020.server", gpus=1)
    (shown,) = kernel.json("jobs", "102")["jobs"]
    assert shown["job"] == "102.server"
    assert "see cgdev history" in kernel.cgdev("jobs", "10", status=65).stderr
    rows = [line.split() for line in as_alice(kernel, "list", job=job).splitlines()]
    assert [row[0] for row in rows if row[-1] in ("MINE", "*")] == ["NAME", "gpu1", "npu0"]
    assert "MINE" not in as_alice(kernel, "list")


def test_an_absent_node_a_mode_a_filter_and_a_variable_are_told_apart(kernel):
    kernel.start("7", ALICE, {"CUDA_VISIBLE_DEVICES": "2,3"}, devices="gpu0,gpu1,gpu2")
    kernel.start("8", devices="gpu3")
    (kernel.machine.root / "dev/nvidia2").unlink()
    (kernel.machine.root / "dev/nvidia0").chmod(0o660)
    assert verdicts(kernel.node.explain("7")) == [
        ("node-missing", "/dev/nvidia2 is absent, or has no driver"),
        ("node-mode", "the file mode of /dev/nvidia0 (0660 root:root) keeps uid 4242 out (EACCES)"),
        (
            "variable",
            "CUDA_VISIBLE_DEVICES=2,3 does not name the job's devices as this process numbers them",
        ),
    ]
    assert verdicts(kernel.node.explain("7", device="gpu3"))[0] == (
        "not-leased",
        "gpu3 is not leased to job 7 (job 8 has it), so its cgroup denies it (EPERM)",
    )


@only_v2
def test_a_second_filter_that_refuses_is_named(kernel):
    job = kernel.start("7", devices="gpu0")
    filters.refuse(Path(job.job.cgroup), 2, 195, 2, name="sd_devices")
    fault = kernel.cgdev("explain", "--pid", job.pid, "gpu0", status=1).stdout.partition("fault: ")
    named = rf"by the eBPF filter sd_devices \(program \d+\) on {job.job.cgroup};"
    assert re.match(rf"/dev/nvidia2 is denied \(EPERM\) {named}", fault[2])


@only_v1
def test_the_v1_list_that_refuses_is_named(kernel):
    (kernel.parent / "devices.deny").write_text("a")
    for rule in ("c 1:* rwm", "c 195:255 rwm", "c 120:* rwm"):
        (kernel.parent / "devices.allow").write_text(rule)
    with pytest.warns(cgdev.CgdevWarning, match="parent cgroup denies"):
        kernel.start("7", devices="gpu0")
    ((cause, message),) = verdicts(kernel.node.explain("7"))
    assert (cause, f"the device list of {kernel.parent}," in message) == ("foreign-filter", True)


def test_an_ordinary_device_under_the_strict_policy(kernel):
    kernel.configure('policy = "strict"')
    kernel.machine.node("fuse", 10, 229)
    kernel.machine.node("null", 1, 3)
    kernel.start("7")
    shown = kernel.cgdev("explain", "7", "/dev/fuse", status=1).stdout
    assert "/dev/fuse is denied (EPERM) by the filter of job 7; add it to allow" in shown
    assert "ok: /dev/null can be opened" in kernel.cgdev("explain", "7", "/dev/null").stdout
    assert "/dev/no is no device" in kernel.cgdev("explain", "7", "/dev/no", status=1).stdout


def test_a_lost_card_and_a_job_with_no_process(kernel):
    kernel.node.grant("7", devices="gpu0,gpu1")
    families.unplug(kernel.machine, "0000:18:00.0")
    findings = kernel.node.explain("7")
    assert [cause for cause, _ in verdicts(findings)] == ["card-missing"]
    assert "gpu1" in [finding.device for finding in findings if finding.severity == "ok"]


@only_v2
def test_a_device_alone_is_given_in_any_of_its_spellings(kernel):
    job = kernel.node.grant("7", devices="gpu0", user=str(ALICE))
    for selector in ("0000:18:00.0", job.devices[0].uuid, "/dev/nvidia2"):
        assert "ok: gpu0 is at" in as_alice(kernel, "explain", selector, job=job)


@only_v2
def test_the_cgroup_is_not_blamed_for_anothers_node_that_is_absent(kernel):
    kernel.start("7")
    (kernel.machine.root / "dev/nvidia2").unlink()
    assert verdicts(kernel.node.explain("7", device="gpu0")) == [
        ("not-leased", "gpu0 is not leased to job 7 (no job has it)")
    ]


@only_v2
def test_a_job_whose_family_has_left_the_config(kernel):
    openable.add(kernel)
    kernel.start("7", devices="card0")
    kernel.configure("")
    assert [cause for cause, _ in verdicts(kernel.node.explain("7"))] == ["card-missing"]
    as_alice(kernel, "env", "7")


def test_a_mig_instance_needs_only_to_read_its_capabilities(kernel):
    families.mig(kernel.machine, 2, [(1, 0), (2, 0)])
    for node in (kernel.machine.root / "dev/nvidia-caps").iterdir():
        node.chmod(0o444)
    kernel.start("7", ALICE, devices="gpu0.1")
    findings = kernel.node.explain("7")
    assert (verdicts(findings), str(findings[-1])) == (
        [],
        "ok: it is denied every other accelerator",
    )


@only_v2
@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["9"], "job 9 has no lease"),
        (["7", "gpu9"], "unknown device 'gpu9'"),
        (["--pid=0"], "no running process has pid 0"),
        (["--pid=99999999"], "no running process"),
        (["7", "gpu0", "--pid=1"], "not both"),
    ],
)
def test_bad_input(kernel, words, said):
    kernel.node.grant("7")
    assert said in kernel.cgdev("explain", *words, status=65).stderr


def test_an_adopted_login_gets_the_jobs_devices_and_an_unadopted_one_is_reported(kernel):
    card = openable.add(kernel)
    job = kernel.start("7", ALICE, devices="gpu2,card0").job
    # Outside the job every GPU is visible, so the job's own has the host's number.
    assert "export CUDA_VISIBLE_DEVICES=2\n" in as_alice(kernel, "env")
    assert "export CUDA_VISIBLE_DEVICES=0\n" in as_alice(kernel, "env", job=job)
    kernel.start("8", ALICE, devices="gpu3")
    assert "you have the jobs 7, 8 on this node; name one" in as_alice(kernel, "env", status=65)
    assert "export CUDA_VISIBLE_DEVICES=3\n" in as_alice(kernel, "env", "8")

    login = kernel.prober()
    login.ask("become", ALICE)
    openable.hold(login, card)
    assert f"held from outside it by pid {login.pid} " in kernel.cgdev("check").stdout
    job.join(login.pid)
    assert login.opens(kernel.machine) == {"card0", "nvidia3", "nvidiactl", "nvidia-uvm"}
    assert kernel.cgdev("check").stdout.startswith("ok: ")


def test_child_cgroups_and_user_namespaces_stay_confined(kernel):
    if subprocess.call(["unshare", "-Ur", "true"], stderr=subprocess.DEVNULL):
        pytest.skip("cannot make a user namespace")
    job = kernel.start("7", devices="gpu0")
    container = Path(job.job.cgroup, "container")
    container.mkdir()
    (container / "cgroup.procs").write_text(str(job.pid))
    assert job.opens(kernel.machine) == {"nvidia2", "nvidiactl", "nvidia-uvm"}
    dev = kernel.machine.root / "dev"
    probe = f"read go; exec unshare -Ur sh -c 'test -r {dev}/nvidia2 && ! test -r {dev}/nvidia0'"
    with subprocess.Popen(["sh", "-c", probe], stdin=subprocess.PIPE) as rootless:
        job.job.join(rootless.pid)
        rootless.communicate(b"\n")
    assert rootless.returncode == 0
    shown = json.loads(kernel.cgdev("explain", "--pid", job.pid, "--json").stdout)["findings"]
    assert (shown[0]["job"], str(container) in shown[1]["message"]) == ("7", True)
    assert kernel.cgdev("check").stdout.startswith("ok: ")
