"""The ways in which a node joins a Slurm cluster: auth/slurm, configless, and dynamic."""

import shutil
import socket
from pathlib import Path

from slurm_cluster import AUTH_SLURM, ETC, HOOKS, HOST, RIG, rig  # noqa: F401

from support.bench import CGDEV, run

# ruff: noqa: F811
# Only slurmd knows that the second file comes first.
GRES = "Name=gpu Type=b File=/dev/nvidia0\nName=gpu Type=a File=/dev/nvidia1\n"
COUNTS = "Gres=gpu:a:1,gpu:b:1"


def each_job_gets_the_gpu_of_its_type(slurm, node):
    for kind, file in {"a": "nvidia1", "b": "nvidia0"}.items():
        job = slurm.sbatch(f"--gres=gpu:{kind}:1", f"probe {kind}")
        assert (slurm.seen(kind).opens, slurm.outcome(job)) == ({file}, "COMPLETED")
    assert "worked out from Slurm's files" not in (RIG / f"slurm/{node}.out").read_text()
    slurm.settle()


def test_a_configless_node_under_auth_slurm_takes_the_plugin_from_its_controller(rig):
    settings = f"{AUTH_SLURM}SlurmctldParameters=enable_configless\nGresTypes=gpu"
    layout = {
        "nodes": ["n1"],
        "slurm": f"{settings}\nNodeName=n1 {HOST} {COUNTS}",
        "gres": GRES,
        "slurmd": ["--conf-server=127.0.0.1"],
    }
    Path("/etc/slurm").mkdir(exist_ok=True)
    shutil.copy(ETC / "slurm.key", "/etc/slurm")
    Path("/etc/slurm/plugstack.conf").write_text(f"include {HOOKS}/cgdev.conf\n")
    slurm = rig.use({**layout, "plugin": False})
    # With --state-dir, check would pass over a daemon that lacks its hooks.
    said = run([*CGDEV, "check"], None, timeout=300).stdout
    assert "add the plugin to the controller's plugstack.conf" in said

    slurm.configure(layout)
    slurm.ask("scontrol", "reconfigure")
    slurm.wait(lambda: slurm.has_logged("n1", "slurmd started on") == 2)
    # The node's commands fall back on the controller's socket, which is on this host too.
    with socket.socket(socket.AF_UNIX) as client:
        client.connect("/run/slurm/sack.socket")
    each_job_gets_the_gpu_of_its_type(slurm, "n1")


def test_a_dynamic_node(rig):
    slurm = rig.use(
        {
            "nodes": ["n1"],
            "slurm": "MaxNodeCount=4\nGresTypes=gpu",
            "gres": GRES,
            "slurmd": ["-Z", "--conf", f"{COUNTS} Port=6818"],
        }
    )
    each_job_gets_the_gpu_of_its_type(slurm, "n1")


def test_a_dynamic_future_node_is_not_drained_as_it_starts(rig):
    node = f"NodeName=future State=FUTURE CPUs=1 Port=6818 {COUNTS}"
    slurm = rig.use(
        {"nodes": ["guest"], "slurm": f"GresTypes=gpu\n{node}", "gres": GRES, "slurmd": ["-F"]}
    )
    assert slurm.states() == {"future": "idle"}
    each_job_gets_the_gpu_of_its_type(slurm, "guest")
