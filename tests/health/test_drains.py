"""The drains, against stand-ins that behave as the sources of pbsnodes and scontrol do."""

import os

import pytest
from npu_host import said

import cgdev
from cgdev.context import Context
from cgdev.state import marks
from cgdev.system.processes import find
from support.scontrol import Scontrol

ISOLATED = "3 0x80E3A201"
# Each keeps the node in the file "node", as its state and its reason, and logs what it is told.
START = """#!/bin/sh
cd "${0%/*}"; echo "$*" >>calls
[ ! -e unreachable ] || { echo cannot connect >&2; exit 1; }
IFS='|' read -r state note <node
"""
TOOLS = {
    # It exits with 0 even where the server refuses.
    "torque": """case "$*" in
n1) printf 'n1\\n     state = %s\\n     note = %s\\n' "$state" "$note" ;;
"-o -N "*" n1") [ -e refuses ] || echo "offline|$3" >node ;;
"-c -N "*" n1") [ -e refuses ] || echo "free|$3" >node ;;
*) exit 2 ;;
esac""",
    # It cuts a comment short, and shows no state for a host whose vnodes differ.
    "openpbs": """case "$*" in
n1) printf 'n1\\n     state = <various>\\n     comment = %s\\n' "$note" ;;
"-v n1") printf 'n1\\n     state = %s\\n     comment = %s\\n' "$state" "$note" ;;
"-o -C "*" n1") printf 'offline|%.79s\\n' "$3" >node ;;
"-r -C "*" n1") printf 'free|%.79s\\n' "$3" >node ;;
*) exit 2 ;;
esac""",
}


@pytest.fixture
def after(host, monkeypatch, scheduler):
    """Gives the scheduler's view of the node after a pass, in which npu2 has this health."""
    if scheduler == "slurm":
        Scontrol(host.scripts)
    else:
        host.script("pbsnodes", START + TOOLS[scheduler])
        (host.scripts / "pbsnodes").chmod(0o755)
    monkeypatch.setenv("PATH", f"{host.scripts}:{os.environ['PATH']}")
    host.build().configure(f'drain = "{scheduler}"\nnode_name = "n1"')

    def after(health, before=None):
        host.script("health.2", health)
        if before:
            host.script("node", before + "\n")
        after.said = said(host.tend())
        return (host.scripts / "node").read_text().strip()

    return after


@pytest.mark.parametrize("scheduler", ["torque", "openpbs"])
def test_a_pbs_node_is_drained_and_resumed_and_anothers_drain_is_left(host, after):
    assert after(ISOLATED, "free|rack 7") == "offline|cgdev: npu2 isolated | rack 7"
    assert after("0") == "free|rack 7"
    assert after(ISOLATED, "offline|BIOS update") == after("0") == "offline|BIOS update"
    after(ISOLATED, "free|")
    assert after("0", "offline|taken over") == "offline|taken over"
    host.script("unreachable", "")
    host.script("health.2", ISOLATED)
    shown = host.bench.cgdev("reset", "--auto", status=69).stdout
    assert "cannot drain the node: pbsnodes exited with status 1: cannot connect" in shown
    assert host.states() == "ffofffff"


@pytest.mark.parametrize("scheduler", ["torque"])
def test_a_change_that_torque_refuses_is_reported_and_tried_again(host, after):
    for health, before, verb in ((ISOLATED, "free|", "drain"), ("0", None, "resume")):
        host.script("refuses", "")
        after(health, before)
        assert f"cannot {verb} the node" in after.said
        (host.scripts / "refuses").unlink()
        assert after(health).startswith("offline" if verb == "drain" else "free")


@pytest.mark.parametrize("scheduler", ["openpbs"])
def test_a_long_reason_costs_openpbs_no_comment_and_the_servers_own_is_not_kept(host, after):
    host.script("health", ISOLATED)
    assert after(ISOLATED, "free|rack 7, on loan").endswith(" | rack 7, on loan")
    after(ISOLATED)
    assert "drained the node" not in after.said
    host.script("health", "0")
    assert after("0") == "free|rack 7, on loan"
    after(ISOLATED, "down|node down: communication closed")
    assert after("0") == "free|"


@pytest.mark.parametrize("scheduler", ["slurm"])
def test_slurm_keeps_what_it_adds_to_the_reason_and_a_drain_for_a_reboot(after):
    assert after(ISOLATED, "IDLE|") == "IDLE+DRAIN|cgdev: npu2 isolated"
    down = "DOWN+DRAIN|cgdev: npu2 isolated : Not responding"
    assert after(ISOLATED, down) == down
    rebooting = "MIXED+REBOOT_REQUESTED+DRAIN|cgdev: npu2 isolated"
    assert after("0", rebooting) == rebooting
    assert after("0", "IDLE+DRAIN|cgdev: npu2 isolated") == "IDLE|"
    assert after(ISOLATED, "IDLE+DRAIN|BIOS") == after("0") == "IDLE+DRAIN|BIOS"


@pytest.mark.parametrize("scheduler", ["slurm"])
def test_a_node_that_has_lost_its_state_undoes_its_drain_and_then_asks_no_more(host, after):
    assert after("0", "IDLE+DRAIN|cgdev: npu2 isolated") == "IDLE|"
    (host.scripts / "calls").unlink()
    after("0")
    assert not (host.scripts / "calls").exists()


@pytest.mark.parametrize("scheduler", ["slurm"])
def test_a_fault_that_cannot_be_recorded_still_drains_the_node(host, after):
    after("0", "IDLE|")
    for draft in ("marks.json.new", "marks-unsaved.json.new"):
        (host.bench.state / draft).mkdir()
    with pytest.raises(cgdev.NodeFaultError, match="cannot write"):
        after(ISOLATED)
    assert "DRAIN" in (host.scripts / "node").read_text()
    assert after("0") == "IDLE|"


@pytest.mark.parametrize("scheduler", ["slurm"])
def test_a_reset_by_hand_that_a_pass_comes_upon_drains_the_node(host, after):
    after("0", "IDLE|")
    under_way = marks.Reset(find(os.getpid()), cgdev.system.files.boot_id())
    Context(**host.bench.keywords).marks_file().save(
        marks.Marks(resets={"0000:12:00.0": under_way})
    )
    assert after("0") == "IDLE+DRAIN|cgdev: npu2 resetting"
