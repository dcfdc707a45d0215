"""The startup and periodic events, and the ones that run beside the daemon."""

import json
import os

import pytest
from pbs_host import is_running, job


def test_the_counts_are_what_pbs_may_hand_out(any_host):
    assert any_host.event("startup").sent == {"n1": {"ngpus": 4, "nnpus": 4}}

    running = job("1.server", "(n1:ngpus=1)")
    any_host.event("begin", running)
    any_host.bench.node.grant("by-hand", gpus=1)
    (any_host.bench.machine.root / "sys/bus/pci/devices/0000:af:00.0").unlink()
    assert any_host.event("periodic", jobs=[running]).sent == {"n1": {"ngpus": 2}}


def test_a_resource_that_the_site_has_not_defined_stops_nothing(any_host):
    any_host.defined.remove("ngpus")
    startup = any_host.event("startup")
    assert startup.sent == {"n1": {"nnpus": 4}}
    assert "cannot publish ngpus=4" in startup.log[0]
    assert len(any_host.start(job("1.server", "(n1:nnpus=1)")).opens) == 1


def test_a_host_that_is_split_into_vnodes_keeps_the_sites_counts(any_host):
    any_host.count("n1[0]", ngpus=2), any_host.count("n1[1]", ngpus=2)
    assert any_host.event("startup").sent == {"n1": {}, "n1[0]": {}, "n1[1]": {}}


def test_periodic_reaps_only_what_pbs_has_lost_and_kills_nothing(any_host):
    listed, lost, lingering = (job(f"{n}.server", "(n1:ngpus=1)") for n in range(3))
    any_host.event("begin", listed)
    any_host.event("begin", lost)
    leftover = any_host.start(lingering)
    any_host.bench.node.grant("by-hand", gpus=1)
    stages = any_host.bench.state / "openpbs"
    for name in ("0.server.job", "1.server.job"):
        os.utime(stages / name, (0, 0))

    any_host.event("periodic", jobs=[listed])
    assert set(any_host.leases()) == {"0.server", "2.server", "by-hand"}
    assert is_running(leftover.pid)
    assert sorted(os.listdir(stages)) == ["0.server.job", "2.server.job"]


@pytest.mark.slow
@pytest.mark.parametrize(("event", "rerun"), [("periodic", False), ("end", False), ("end", True)])
def test_a_slow_hook_spares_a_job_that_began_after_it(any_host, event, rerun):
    if rerun:
        any_host.event("begin", job("1.server", "(n1:ngpus=1)"))
    hook = any_host.bench.prober()
    any_host.event("begin", job("1.server", "(n1:ngpus=1)"))
    call = {"hook": hook.pid, "jobs": [], "job": "1.server"}
    any_host.bench.cgdev("hook", "openpbs", event, input=json.dumps(call))
    assert list(any_host.leases()) == ["1.server"]
    assert (any_host.bench.state / "openpbs/1.server.job").read_text() == "leased"


def test_a_clock_that_was_set_back_keeps_no_lease_alive(any_host):
    each = job("1.server", "(n1:ngpus=1)")
    any_host.event("begin", each)
    path = any_host.bench.state / "leases.json"
    ledger = json.loads(path.read_text())
    ledger["leases"][0]["granted"] += 3600
    path.write_text(json.dumps(ledger))
    any_host.event("end", each)
    assert any_host.leases() == {}
