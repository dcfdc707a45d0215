"""From a card's fault to its return, under real Slurm and with no command by hand.

The stand-ins are the card, the log's record, the driver's reset and CUDA. The timer is a loop.
"""

import itertools
import re
import sys
from pathlib import Path

from slurm_cluster import HOME, HOST, RIG, rig, script  # noqa: F401

from cgdev.hardware.providers.nvidia.health import NvidiaHealth
from cgdev.health import decision
from support import guest
from support.bench import run
from support.kmsg import Log

# ruff: noqa: F811
LAYOUT = {
    "nodes": ["n1"],
    "slurm": f"GresTypes=gpu\nNodeName=n1 {HOST} CPUs=8 Gres=gpu:1",
    "gres": "Name=gpu File=/dev/nvidia2",
    "cgdev": f"""[reset]
auto = true
drain = "slurm"
node_name = "n1"
custom_hooks = ["{RIG}/try"]
""",
}


def install_hook(bench):
    """The manual's, with a library of our own for CUDA."""
    run(["cc", "-shared", "-fPIC", "-o", RIG / "libcuda.so.1", guest.TESTS / "support/runtimes.c"])
    gpu = bench.devices()["gpu0"]
    card = f"{bench.machine.root}/dev/nvidia2 {gpu.pci} {gpu.uuid[4:].replace('-', '')} 2"
    manual = (guest.TESTS.parent / "docs/diagnosis.md").read_text()
    (hook,) = re.findall(r"(?s)```sh\n#!/bin/sh\n(names=.*?)```", manual)
    lines = [
        f"export LD_LIBRARY_PATH={RIG} STAND_IN_DEVICES='{card}'",
        f'python3() {{ {sys.executable} "$@"; }}',
        f'cgdev() {{ {" ".join(bench.command())} "$@"; }}',
    ]
    script(RIG / "try", "\n".join(["#!/bin/sh", *lines, hook]))


def test_the_note_the_drain_the_reset_the_selftest_and_the_return(rig, monkeypatch):
    slurm, bench = rig.use(LAYOUT), rig.bench
    install_hook(bench)
    monkeypatch.setattr(NvidiaHealth, "reset", lambda *_: Path(HOME, "was-reset").touch())
    monkeypatch.setattr(decision, "IDLE_SECONDS", 5)
    forged = "--comment='x\n   AdminComment=forged'"
    log = Log(bench.machine)
    log.write("an older record")
    # The array's last task has the number of the whole array.
    line = "[ $SLURM_ARRAY_TASK_ID = 0 ] || { touch began; hold end; }"
    job = slurm.sbatch(f"--array=0-1 --gres=gpu:1 {forged}", line)
    slurm.wait((HOME / "began").exists)
    slurm.ask("scontrol", "update", f"jobid={job}_1", 'AdminComment={"site": "a, b"}')
    log.xid("18", 48)
    slurm.let_go("end")
    slurm.wait(lambda: not slurm.ask("squeue", "-h"))
    shown = slurm.alice("scontrol", "show", "job", job).stdout
    told = "cgdev: on guest, gpu0 had xid-48, which seems to be the card's fault"
    assert f'AdminComment={{"site": "a, b"}}; {told}' in shown, slurm.logs()
    assert shown.count(told) == 1
    assert "xid" not in (HOME / f"slurm-{job}_1.out").read_text()

    findings = bench.node.tend()
    assert slurm.ask("sinfo", "-hRo%E") == "cgdev: gpu0 restart-device", str(findings)
    slurm.sbatch("--gres=gpu:1", "test -e was-reset && probe next")
    slurm.wait(lambda: "resumed the node n1" in [f.message for f in bench.node.tend()])
    assert slurm.seen("next").opens == {"nvidia2"}
    slurm.settle()
    told = bench.json("history", "--device=gpu0", timeout=300)
    events = [event["event"] for event in told["events"]]
    assert events[-4:] == ["fault", "out-of-service", "reset", "back-in-service"]
    assert [bool(entry["faults"]) for entry in told["jobs"][-4:]] == [False, True, False, False]
    assert told["jobs"][-2]["job"].startswith("selftest")


def test_srun_gets_the_comment_and_a_cancelled_job_a_line_in_its_error_file(rig):
    slurm, log = rig.use(LAYOUT), Log(rig.bench.machine)
    log.write("an older record")
    log.path.chmod(0o666)
    record = f"3,{log.sequence},0,-;NVRM: Xid (PCI:0000:18:00): 31, pid=7"
    line = f"echo '{record}' >> {log.path}; echo $SLURM_JOB_ID"
    job = slurm.alice("srun", "--gres=gpu:1", "sh", "-c", line).stdout.strip()
    told = "cgdev: on guest, gpu0 had xid-{}, which seems to be the job's fault"
    assert f"AdminComment={told.format(31)}" in slurm.alice("scontrol", "show", "job", job).stdout

    job = slurm.sbatch("--gres=gpu:1", "touch began", "hold all")
    slurm.wait((HOME / "began").exists)
    Log(rig.bench.machine).xid("18", 13)
    slurm.ask("scancel", job)
    slurm.settle()
    assert (HOME / f"slurm-{job}.out").read_text().count(told.format(13)) == 1, slurm.logs()


def test_with_two_causes_in_any_order_the_node_is_out_until_the_last_is_gone(rig):
    gres = {
        "slurm": LAYOUT["slurm"].replace("gpu:1", "gpu:2"),
        "gres": "Name=gpu File=/dev/nvidia[0-1]",
    }
    slurm = rig.use({**LAYOUT, **gres, "cgdev": '[reset]\ndrain = "slurm"\nnode_name = "n1"'})
    node = slurm.bench.node

    def card(is_faulty):
        counter = "sys/bus/pci/devices/0000:af:00.0/aer_dev_fatal"
        slurm.bench.machine.write(counter, f"TOTAL_ERR_FATAL {+is_faulty}")

    def start(is_failing):
        if not is_failing:
            return node.online("gpu1")
        node.offline("gpu1", reason="fan")
        # A drained node gets no job, so this is the one that was on its way as the drain came.
        slurm.ask("scontrol", "update", "nodename=n1", "state=undrain")
        job = slurm.sbatch("--gres=gpu:1 --no-requeue", "true")
        slurm.wait(lambda: f"job {job}: gpu1 is offline" in slurm.ask("sinfo", "-hRo%E"))
        return slurm.wait(lambda: not slurm.ask("squeue", "-h"))

    for added, removed in itertools.product([(card, start), (start, card)], repeat=2):
        states = []
        for cause, is_on in (*((each, True) for each in added), *((r, False) for r in removed)):
            cause(is_on), node.tend()
            states.append(slurm.states()["n1"].rstrip("*"))
        assert states == ["drained", "drained", "drained", "idle"], slurm.logs()
