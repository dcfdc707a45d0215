"""The node is out for as long as any cause lasts, and no longer, under every scheduler."""

import itertools
import json
import os
import random

import pytest
import scheduler_rigs

from cgdev.health.monitor import HealthCheck
from cgdev.schedulers import health_check
from support.bench import run
from support.marks import IS_FULL, only_usual

pytestmark = only_usual
IN_SERVICE = ("IDLE|", "free|")
# It dies just before or just after its Nth write of a file or call of a scheduler's command.
KILLED = """
import os, sys
from cgdev.cli import main
from cgdev.state import store
from cgdev.system import programs
left = {points}
def point():
    global left
    if (left := left - 1) < 0:
        os._exit(9)
def fatal(real):
    return lambda *given, **more: (point(), real(*given, **more), point())[1]
store.save, programs.output = fatal(store.save), fatal(programs.output)
main({words})
"""


def under(scheduler):
    return pytest.mark.parametrize("site", [scheduler], indirect=True)


class Site:
    """Two causes. `start` is one that a job's start meets, and `card` one that the timer finds."""

    def __init__(self, rig):
        self.rig, self.causes, self._jobs = rig, set(), map(str, itertools.count(10))

    def add(self, cause):
        if cause == "start":
            self.rig.break_starts()
            assert not self.rig.begin(next(self._jobs), [3])
        else:
            self._set_errors(1)
        self.causes.add(cause)

    def remove(self, cause):
        self.rig.mend_starts() if cause == "start" else self._set_errors(0)
        self.causes.discard(cause)

    def _set_errors(self, count):
        path = "sys/bus/pci/devices/0000:18:00.0/aer_dev_fatal"
        self.rig.bench.machine.write(path, f"TOTAL_ERR_FATAL {count}")

    def kill_a_health_check(self, points):
        words = [*self.rig.bench.options, "reset", "--auto"]
        run(self.rig.bench.python(KILLED.format(points=points, words=words)), None)

    def let_the_drain_age(self):
        path = self.rig.bench.state / "availability.json"
        state = json.loads(path.read_text())
        told = [{**each, "drained_at": 1.0} for each in state["told"]]
        path.write_text(json.dumps({**state, "told": told}))

    def settle(self):
        self.rig.bench.cgdev("reset", "--auto", status=None)
        self.rig.time_passes()
        state = self.rig.node_state()
        assert "|cgdev: " in state if self.causes else state in IN_SERVICE, (state, self.causes)
        return state


@pytest.fixture(params=["Slurm", "Torque", "OpenPbs"])
def site(request, kernel, monkeypatch):
    rig = getattr(scheduler_rigs, request.param)(kernel)
    for name, value in rig.drain_for_faults().items():
        monkeypatch.setenv(name, value.replace("$PATH", os.environ["PATH"]))
    yield Site(rig)
    rig.close()


@pytest.mark.slow
@pytest.mark.parametrize("added", [("start", "card"), ("card", "start")], ids="-".join)
@pytest.mark.parametrize("removed", [("start", "card"), ("card", "start")], ids="-".join)
def test_with_two_causes_in_any_order_the_node_is_out_until_the_last_is_gone(site, added, removed):
    site.settle()
    for cause in added:
        site.add(cause), site.settle()
    site.remove(removed[0])
    assert ("job 10" in site.settle()) == (removed[0] == "card")
    site.remove(removed[1]), site.settle()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20 if IS_FULL else 2))
def test_random_causes_and_kills_never_leave_the_node_wrongly_in_or_out(site, seed):
    chance = random.Random(seed)
    for _ in range(8):
        for cause in chance.sample(["start", "card"], chance.randint(1, 2)):
            (site.remove if cause in site.causes else site.add)(cause)
            site.kill_a_health_check(chance.randrange(12))
            # No kill lets the node in while a failed start is still to be cured.
            assert "start" not in site.causes or "|cgdev: " in site.rig.node_state()
        site.settle()


@pytest.mark.slow
def test_a_damaged_record_stops_no_drain_and_the_repair_sets_it_aside(site):
    bench = site.rig.bench
    site.settle()
    (bench.state / "availability.json").write_text("damaged")
    assert ("fault", "state-damaged", None) in bench.findings()
    assert ("fault", "state-damaged", None) not in bench.findings("--repair")
    (bench.state / "availability.json").write_text("damaged")
    site.add("card"), site.settle()
    site.remove("card"), site.settle()


@under("Slurm")
def test_a_failed_start_whose_record_is_lost_waits_for_an_administrator(site):
    site.add("start")
    (site.rig.bench.state / "availability.json").write_text("damaged")
    site.settle(), site.settle()
    site.remove("start")
    site.rig.node.scontrol.set(node="IDLE|")
    site.settle()


@under("Slurm")
def test_a_record_that_cannot_be_read_stops_no_drain_and_is_left_as_it_is(site):
    site.settle()
    (record := site.rig.bench.state / "availability.json").write_text('{"format": 99}')
    site.add("start")
    assert "|cgdev: job 10" in site.rig.node_state()
    assert record.read_text() == '{"format": 99}'


@under("Slurm")
def test_a_later_job_that_holds_the_gpu_is_not_taken_for_the_old_cause(site):
    site.add("start"), site.remove("start")
    site.rig.node.scontrol.set(node="IDLE|")
    assert site.rig.begin("8", [3])
    site.settle()


@under("Slurm")
def test_with_no_valid_config_nothing_is_resumed(site):
    site.add("card"), site.settle()
    site.rig.configure('[reset]\ndrain = "slurm"\ntypo = 1')
    for path in site.rig.bench.state.glob("last-config*"):
        path.unlink()
    site.rig.node.hook("resume")
    assert "DRAIN|cgdev: " in site.rig.node_state()


@under("Slurm")
def test_a_resume_between_a_health_checks_drain_and_its_mark_is_put_right(site, monkeypatch):
    def finish(check, progress, real=HealthCheck.finish):
        site.rig.node.hook("resume")
        return real(check, progress)

    monkeypatch.setattr(HealthCheck, "finish", finish)
    site.add("card")
    health_check.run(site.rig.node.context, False, print)
    assert "DRAIN|cgdev: gpu0" in site.rig.node_state()


@under("OpenPbs")
def test_a_resume_that_never_reached_the_server_is_sent_again(site):
    site.settle(), site.add("start")
    drained = site.settle()
    site.let_the_drain_age(), site.remove("start")
    call = json.dumps({"hook": os.getpid(), "node": "n1", "vnodes": ["n1"], "jobs": []})
    answer = site.rig.bench.cgdev("hook", "openpbs", "periodic", input=call).stdout
    assert "online" in answer
    assert site.rig.node_state() == drained
    site.settle()


@under("OpenPbs")
def test_a_card_that_stays_out_does_not_have_the_whole_cluster_listed_each_period(site):
    site.rig.bench.cgdev("offline", "gpu0", "--reason", "fan")
    site.settle(), site.settle(), site.rig.host.server.calls()
    site.settle()
    assert site.rig.host.server.calls() == []
