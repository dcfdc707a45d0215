"""The model, and the real kernel behind a job's filter, give the same answer to every question."""

import os
import random
import stat

import pytest

from cgdev.cgroups import filters, mounts
from cgdev.model.variables import NO_CHANGES
from cgdev.model.whitelist import ALL, LAST_MAJOR, MKNOD, READ, WRITE, Rule, Whitelist
from cgdev.state.lease import Lease

MAJORS = (119, 120, 121, 122, 123, 511)
MINORS = (0, 1, 255, 1048575)
DEVICES = [(kind, major, minor) for kind in "cb" for major in MAJORS for minor in MINORS]
MODES = {0: os.F_OK, READ: os.R_OK, WRITE: os.W_OK, READ | WRITE: os.R_OK | os.W_OK}


def random_whitelist(rng, minors=MINORS):
    rules = []
    for _ in range(rng.randint(0, 14)):
        kind, access, shape = rng.choice("ccb"), rng.randint(1, ALL), rng.random()
        first, last = sorted(rng.choices(MAJORS, k=2))
        if shape < 0.6:
            rules.append(Rule(kind, first, first, rng.choice(minors), access))
        elif shape < 0.8:
            rules.append(Rule(kind, first, first, None, access))
        elif shape < 0.97:
            rules.append(Rule(kind, first, last, None, access))
        else:
            rules.append(Rule(kind, 0, LAST_MAJOR, None, access))
    return Whitelist(rules)


def enforce(path, whitelist, made=True, accelerators=()):
    """As for a job: on a cgroup that cgdev made, or on a scheduler's."""
    cgroup = mounts.containing(str(path)).foreign(str(path))
    cgroup = cgroup._replace(inode=None) if made else cgroup
    rules = [str(rule) for rule in whitelist.rules]
    lease = Lease("token", "j", None, None, {}, [], rules, NO_CHANGES, False, 0.0, cgroups=[cgroup])
    filters.enforce(cgroup, lease.whitelist, accelerators, lease)


@pytest.fixture
def ask(kernel):
    """Every answer that a process gets once it is in a cgroup."""
    paths = {device: kernel.directory / "{}-{}-{}".format(*device) for device in DEVICES}
    for (kind, major, minor), path in paths.items():
        os.mknod(path, stat.S_IFCHR if kind == "c" else stat.S_IFBLK, os.makedev(major, minor))
    prober = kernel.prober()

    def ask(cgroup):
        (cgroup / "cgroup.procs").write_text(str(prober.pid))
        answers = {}
        for device, path in paths.items():
            for access, mode in MODES.items():
                answers[device, access] = prober.access(path, mode)
            answers[device, MKNOD] = prober.ask("mknod", kernel.directory / "new", *device)
        return answers

    return ask


def foretold(*whitelists):
    return {
        (device, access): "ok" if all(w.allows(*device, access) for w in whitelists) else "EPERM"
        for device in DEVICES
        for access in (*MODES, MKNOD)
    }


def test_on_new_cgroups(kernel, ask):
    answers = []
    for seed in range(40):
        whitelist = random_whitelist(random.Random(seed))
        job = kernel.parent / f"job{seed}"
        job.mkdir()
        enforce(job, whitelist)
        expected = foretold(whitelist)
        assert ask(job) == expected, (seed, [str(rule) for rule in whitelist.rules])
        answers += expected.values()
    assert 0.1 < answers.count("ok") / len(answers) < 0.9


@pytest.mark.slow
def test_after_each_update_of_one_cgroup(kernel, ask):
    job = kernel.parent / "job"
    job.mkdir()
    for seed in range(100, 140):
        whitelist = random_whitelist(random.Random(seed))
        enforce(job, whitelist)
        assert ask(job) == foretold(whitelist), seed


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::cgdev.CgdevWarning")
@pytest.mark.parametrize("order", ["below", "narrowed"])
def test_two_whitelists_give_what_both_allow(kernel, ask, order):
    for seed in range(200, 220):
        rng = random.Random(seed)
        outer, inner = random_whitelist(rng), random_whitelist(rng)
        parent = kernel.parent / f"parent{seed}"
        parent.mkdir()
        enforce(parent, outer)
        (parent / "job").mkdir()
        if order == "below":
            enforce(parent / "job", inner)
        else:
            enforce(parent / "job", inner, False, [])
        # F_OK needs any access from each list: one list on v1, but two programs on v2.
        answers, expected = ask(parent / "job"), foretold(outer, inner)
        assert [key for key in expected if key[1] and answers[key] != expected[key]] == [], seed


def test_narrowing_a_cgroup_that_allowed_everything(kernel, ask):
    for seed in range(300, 310):
        whitelist = random_whitelist(random.Random(seed), minors=MINORS[:3])
        job = kernel.parent / f"job{seed}"
        (job / "step").mkdir(parents=True)
        known = [(major, minor) for _, major, minor in DEVICES]
        enforce(job, whitelist, False, known)
        answers, expected = ask(job / "step"), foretold(whitelist)
        # On v1, denials cannot refuse F_OK, or name every minor of a block major.
        asked = [key for key in expected if key[1] and key[0][::2] != ("b", MINORS[-1])]
        assert [key for key in asked if answers[key] != expected[key]] == [], seed
