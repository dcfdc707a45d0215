"""The device filters above a process, and which of them denies a device."""

import os
from collections.abc import Iterator

from cgdev.cgroups import bpf, v1, v2
from cgdev.diagnose.target import Target
from cgdev.jobs import guard
from cgdev.model.devices import DeviceNode
from cgdev.model.findings import Finding, ok
from cgdev.state.ledger import Ledger

ROLES = {v2.NAME: "a job's lease", guard.NAME: "the guard"}


class Filters:
    """The filters from a process's cgroup up to the root. Only root can list v2's programs."""

    def __init__(self, target: Target, ledger: Ledger) -> None:
        self._target, self._ledger = target, ledger
        self._lists: list[tuple[str, v1.Entries]] = []
        self._programs: list[tuple[str, bpf.Program]] = []
        self._is_complete = True
        for hierarchy, leaf in target.cgroups:
            paths = [leaf]
            while len(paths[-1]) > len(hierarchy.mount_point):
                paths.append(os.path.dirname(paths[-1]))
            if hierarchy.version == 1:
                self._lists = [(p, found) for p in paths if (found := v1.read(p)) is not None]
                continue
            try:
                running = v2.programs(leaf, effective=True)
                self._programs = [
                    (p, each) for p in paths for each in v2.programs(p) if each in running
                ]
            except PermissionError:
                self._is_complete = False

    def listed(self) -> Iterator[Finding]:
        for path, entries in self._lists:
            yield ok("filter", f"{path} has a device list of {len(entries)} entries")
        for path, program in self._programs:
            role = ROLES.get(program.name, "not cgdev's")
            yield ok("filter", f"{_program(program, path)} is {role}")

    def culprit(self, node: DeviceNode, kind: str = "c") -> tuple[str, str]:
        """For a device file that the kernel denied: a finding's cause, and who denied it."""
        target, numbers = self._target, (kind, node.major, node.minor)
        if target.is_confined and target.lease:
            whitelist = target.lease.whitelist
            if not whitelist.allows(*numbers, v1.READ_WRITE):
                return "lease", f"the filter of job {target.lease.job}"
        if not guard.allows(self._ledger, target.account.uid, *numbers):
            return "guard", "the guard"
        # Denials propagate downwards, so the highest list with the denial is its source.
        for path, entries in reversed(self._lists):
            if not v1.allows(entries, numbers):
                return "foreign-filter", f"the device list of {path}, or a denial above it"
        foreign = [_program(p, path) for path, p in self._programs if p.name not in ROLES]
        if foreign:
            return "foreign-filter", " or ".join(foreign)
        if not self._is_complete:
            return "foreign-filter", "a filter that only root can name"
        return "foreign-filter", "a filter that cannot be read back, such as a v1 denial"


def _program(program: bpf.Program, path: str) -> str:
    return f"the eBPF filter {program.name or 'with no name'} (program {program.id}) on {path}"
