"""Compares each job's filters with its lease, and its lease's rules with today's hardware."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

from cgdev.cgroups import filters, probe, tree, v1, v2
from cgdev.cgroups.program import assemble
from cgdev.errors import NodeFaultError, cause_with_path, some
from cgdev.hardware.inventory import Inventory
from cgdev.jobs import refresh
from cgdev.model.findings import Finding, fault, warning
from cgdev.state.lease import JobCgroup, Lease
from cgdev.system.files import closing

REPAIR = "run cgdev check --repair"
# A device file that every machine has, and that the strict policy denies.
WITNESS = "/dev/kmsg", 1, 11


def check_filters(inventory: Inventory, leases: Iterable[Lease]) -> list[Finding]:
    """Only root can look at the kernel's filters."""
    findings: list[Finding] = []
    unreadable: dict[str, Lease] = {}
    for lease in (each for each in leases if each.enforced):
        for cgroup in lease.cgroups:
            try:
                if not cgroup.exists():
                    continue
                if cgroup.version == 2:
                    findings += _on_v2(lease, cgroup)
                elif (entries := v1.read(cgroup.path)) is not None:
                    findings += _on_v1(lease, cgroup, entries)
                # A probe in an empty cgroup could keep the scheduler from removing it.
                elif tree.members(cgroup.path) or (cgroup.made and not tree.children(cgroup.path)):
                    unreadable[cgroup.path] = lease
            except (OSError, NodeFaultError) as error:
                if os.path.exists(cgroup.path) or not os.path.exists(cgroup.mount[0]):
                    findings.append(_unknown(f"job {lease.job}", error))
    return findings + _by_probing(inventory, unreadable)


def _on_v2(lease: Lease, cgroup: JobCgroup) -> Iterator[Finding]:
    ours = [program for program in v2.programs(cgroup.path) if program.name == v2.NAME]
    if not ours:
        yield _removed(lease, f"{cgroup.path} has no filter of cgdev's")
        return
    with closing(filters.new_counts()) as descriptor:
        expected = v2.tag_of(assemble(lease.whitelist, descriptor))
    if any(program.tag != expected for program in ours):
        yield _changed(lease, f"the program on {cgroup.path} is not the one for its lease")


def _on_v1(lease: Lease, cgroup: JobCgroup, entries: v1.Entries) -> Iterator[Finding]:
    excess, lacking = v1.differences(cgroup.path, entries, lease.whitelist)
    if excess:
        yield _changed(lease, f"{cgroup.path} also allows {some(excess)}")
    # Missing entries are no finding in a scheduler's cgroup, which the scheduler may narrow.
    elif lacking and cgroup.made:
        # Only a warning: the job is still confined, and no repair undoes a parent's denial.
        found = _changed(lease, f"{cgroup.path} denies {some(lacking)}, which the job should have")
        remedy = f"{REPAIR}; if this warning stays, a parent cgroup denies the device"
        yield replace(found, severity="warning", remedy=remedy)


def _by_probing(inventory: Inventory, leases: dict[str, Lease]) -> list[Finding]:
    """Probe from inside, as v1 does not show the denials of a list that allows by default."""
    nodes = {inventory.machine.path(n.path): n for d in inventory.devices for n in d.nodes}
    numbers = {path: (node.major, node.minor) for path, node in nodes.items()}
    numbers[WITNESS[0]] = WITNESS[1:]
    questions = {}
    for cgroup, lease in leases.items():
        whitelist = lease.whitelist
        questions[cgroup] = [path for path, n in numbers.items() if not whitelist.access("c", *n)]
    try:
        answers = probe.open_in(questions)
    except NodeFaultError as error:
        return [_unknown(f"job {some(sorted({each.job for each in leases.values()}))}", error)]
    names = {path: node.path for path, node in nodes.items()}
    return [
        _removed(leases[cgroup], f"{cgroup} lets it open {some([names.get(p, p) for p in paths])}")
        for cgroup, paths in answers.items()
        if paths
    ]


def _removed(lease: Lease, evidence: str) -> Finding:
    message = f"job {lease.job} is not confined: {evidence}"
    return fault("filter-removed", message, REPAIR, job=lease.job)


def _changed(lease: Lease, evidence: str) -> Finding:
    message = f"the filter of job {lease.job} was changed: {evidence}"
    return fault("filter-changed", message, REPAIR, job=lease.job)


def _unknown(jobs: str, error: Exception) -> Finding:
    message = f"cannot tell whether {jobs} is confined: {cause_with_path(error)}"
    return warning("incomplete", message, "run the check again, as root on the host itself")


def check_rules(inventory: Inventory, leases: Iterable[Lease]) -> Iterator[Finding]:
    """Find jobs whose rules are outdated by a driver's load or reload, or by a new config."""
    leasable = (device for device in inventory.devices if device.exclusive)
    reserved = {(n.major, n.minor): n.path for device in leasable for n in device.nodes}
    on_major = {major: path for (major, _), path in sorted(reserved.items(), reverse=True)}
    for lease in leases:
        if not lease.enforced:
            continue
        whitelist = lease.whitelist
        held = refresh.devices(inventory, lease)
        shared = [n for device in refresh.still_shared(inventory, lease) for n in device.nodes]
        own = {(n.major, n.minor) for n in [*shared, *(n for d in held for n in d.nodes)]}
        withheld = inventory.withheld - {node.major for node in shared}
        withheld -= {*inventory.machine.majors(*lease.extras.drivers)}
        single = {
            (r.first, r.minor) for r in whitelist.rules if r.type == "c" and r.minor is not None
        }
        wide = sorted(m for m in withheld if whitelist.access("c", m, None))
        exposed = [on_major[major] for major in wide if major in on_major]
        exposed += sorted(reserved[n] for n in single if n in reserved and n not in own)
        needed = [n for device in held for n in device.nodes]
        needed += [n for f in {d.family for d in held} for n in inventory.control_files.get(f, [])]
        lost = [n.path for n in needed if not whitelist.access("c", n.major, n.minor)]

        start = f"a driver or the config has changed since job {lease.job} started, so the job"
        if exposed:
            message = f"{start} can open devices that are not its own, such as {some(exposed)}"
            yield fault("filter-outdated", message, REPAIR, job=lease.job)
        elif lost:
            yield warning(
                "filter-outdated", f"{start} is denied {some(lost)}", REPAIR, job=lease.job
            )
        elif wide:
            message = f"{start} can open every device of major {some([*map(str, wide)])}"
            yield warning("filter-outdated", message, REPAIR, job=lease.job)
        if paths := [node.path for node in needed if node.path in lease.out_of_reach]:
            message = f"{start} is denied {some(paths)} in the v1 cgroups that its owner had made"
            yield warning("out-of-reach", message, "start the job again", job=lease.job)
