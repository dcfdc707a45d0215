"""`cgdev selftest`: runs a short job on each accelerator, and says what that has proved.

Each job has a worker in a session of its own, which releases it even if the command is killed.
"""

from __future__ import annotations

import os
import stat
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from cgdev.context import Context
from cgdev.diagnose import explain, target, trial
from cgdev.errors import BadInputError, BusyError, CgdevError, some
from cgdev.hardware.inventory import Inventory
from cgdev.hardware.providers.runtimes import Runtime
from cgdev.jobs import confine, grant, release, run
from cgdev.jobs.draft import GrantOptions
from cgdev.model.devices import Device, Request, countable
from cgdev.model.findings import Finding, fault, ok, warning
from cgdev.plan import placement
from cgdev.state.lease import Lease
from cgdev.state.marks import Marks
from cgdev.system import forked, processes, syslog
from cgdev.system.accounts import Account

USUAL_USER = "nobody"
PROVED = "computes"
VENDORS_TOOL = "try the vendor's own tool on it, outside any job"


def selftest(context: Context, selectors: Sequence[str], user: str | None) -> list[Finding]:
    context.require_control("run a self-test")
    account = run.account(user or USUAL_USER)
    if account.uid == 0:
        raise BadInputError("no file mode and no guard stops root, so name an ordinary user")
    inventory = context.scan(thorough=True, pace="patient")
    ledger = release.current_ledger(context)
    devices = ledger.annotate(inventory.devices)
    named = placement.named(devices, selectors)
    if others := [d.name for d in named if d.kind == "rdma" or not d.exclusive]:
        raise BadInputError(f"{some(others)} is no accelerator")
    chosen = named or [d for d in countable(devices) if d.kind != "rdma" and d.exclusive]
    if not chosen:
        return [warning("not-proved", "this node has no accelerator", "see cgdev list")]
    if user is None:
        account = account._replace(groups=[*{*account.groups, *_groups(inventory, chosen)}])

    tester, findings = _Tester(context, inventory, account), []
    if context.config.audit:
        message = "only these jobs are confined: the node is in audit mode"
        findings.append(warning("audit", message, 'set mode = "enforce" when you are content'))
    findings += tester.without_device(chosen)
    for device in chosen:
        if reason := _why_not(device, ledger.marks, bool(named)):
            own = [_skipped(device, reason)]
        else:
            own = tester.with_device(device, ignores_marks=bool(named))
        if named and not any(f.severity == "fault" or f.cause == PROVED for f in own):
            own.append(fault("not-proved", f"{device.name} was named, and is not proved", None))
        findings += (replace(finding, device=device.name) for finding in own)
    return findings


def _groups(inventory: Inventory, devices: list[Device]) -> Iterator[int]:
    """Those that a site gives its users for these devices, such as `render`."""
    controls = (node for d in devices for node in inventory.control_files.get(d.family, []))
    for node in (*controls, *(node for device in devices for node in device.nodes)):
        try:
            status = os.stat(inventory.machine.path(node.path))
        except OSError:
            continue
        if status.st_gid != 0 and status.st_mode & stat.S_IRGRP:
            yield status.st_gid


def _why_not(device: Device, marks: Marks, is_named: bool) -> str | None:
    if device.jobs:
        return f"job {some([*device.jobs])} has it"
    if device.state == "free" or (is_named and device.state == "offline"):
        return None
    reset = marks.resets.get(device.card_identity)
    # An open device would spoil a reset, unless that waits for this as its hook.
    if is_named and device.state == "resetting" and reset and _descends_from(reset.worker.pid):
        return None
    return f"it is {device.state}" + (f" ({device.reason})" if device.reason else "")


def _descends_from(ancestor: int) -> bool:
    pid = os.getpid()
    while pid != ancestor and (status := processes.status(pid)):
        pid = status.parent
    return pid == ancestor


def _skipped(device: Device, reason: str) -> Finding:
    remedy = "name it, to try it all the same" if device.state == "offline" else "try it later"
    return warning("skipped", f"{device.name} was not tried: {reason}", remedy)


class _Tester:
    def __init__(self, context: Context, inventory: Inventory, account: Account) -> None:
        self._context, self._inventory, self._account = context, inventory, account
        self._command = os.getpid()

    def with_device(self, device: Device, ignores_marks: bool) -> list[Finding]:
        runtime = self._inventory.providers[device.family].compute_runtime()

        def inside(lease: Lease, cgroup: str | None) -> list[Finding]:
            # The runtime goes first, as it may be the one to make the device files.
            outcome = runtime and self._try(runtime, cgroup, lease.env.applied_to(os.environ))
            allowed = f"a job of {lease.user} can open {device.name}, and no other accelerator"
            findings = self._ask_kernel(lease) or [ok("confinement", allowed)]
            if not (runtime and outcome):
                message = f"{device.name} is not proved to compute: cgdev knows no runtime for it"
                return [*findings, warning("runtime-absent", message, "try a job of your own")]
            if any(finding.severity == "fault" for finding in findings):
                return findings
            return [*findings, _judge(runtime, device, outcome)]

        return self._in_job(device, ignores_marks, inside)

    def without_device(self, chosen: list[Device]) -> list[Finding]:
        families = dict.fromkeys(device.family for device in chosen)
        runtimes = [self._inventory.providers[family].compute_runtime() for family in families]

        def inside(lease: Lease, cgroup: str | None) -> list[Finding]:
            findings = self._ask_kernel(lease)
            # With none of the job's variables, only the kernel hides a device from the runtime.
            plain = {name: v for name, v in os.environ.items() if name not in lease.env.forced}
            for runtime in filter(None, runtimes):
                if seen := self._try(runtime, cgroup, plain, copies=False).seen:
                    message = f"in a job with no device, {runtime.name} sees {_listed(seen)}"
                    findings.append(fault("runtime-devices", message, "see cgdev check"))
            return findings or [ok("confinement", "a job with no device is refused all of them")]

        return self._in_job(None, False, inside)

    def _try(
        self, runtime: Runtime, cgroup: str | None, variables: dict[str, str], copies: bool = True
    ) -> trial.Outcome:
        return trial.run(runtime, cgroup, self._account, variables, copies, self._is_wanted)

    def _is_wanted(self) -> bool:
        return os.getppid() == self._command

    def _ask_kernel(self, lease: Lease) -> list[Finding]:
        who = target.for_cgroup(lease, self._account)
        found = explain.walk(self._context, self._context.ledger(), who)
        return [replace(finding, job=None) for finding in found if finding.severity != "ok"]

    def _in_job(
        self,
        device: Device | None,
        ignores_marks: bool,
        inside: Callable[[Lease, str | None], list[Finding]],
    ) -> list[Finding]:
        context, account = self._context, self._account
        request = Request(devices=(placement.exactly(device.id),) if device else ())

        def work() -> list[Finding]:
            job = f"selftest-{os.getpid()}"
            options = GrantOptions(account.name, account.uid, keeper=os.getpid(), fresh=True)
            options = options._replace(mode="enforce", ignores_marks=ignores_marks)
            try:
                lease = grant.grant(context, job, request, options, self._inventory)
            except BusyError as error:
                assert device is not None
                return [_skipped(device, str(error))]
            try:
                return inside(*confine.prepare_for_child(context, job, lease.token))
            finally:
                release.release(context, job, lambda now: now.token == lease.token)

        def answer() -> object:
            # The findings say what the grant would warn of.
            warnings.simplefilter("ignore")
            try:
                return [finding.as_json() for finding in work()]
            except Exception as error:
                raise syslog.explained(error) from None

        name = f"the job on {device.name}" if device else "the job with no device"
        try:
            return [Finding(**f) for f in forked.Call(name, answer, detached=True).result(None)]
        except CgdevError as error:
            return [fault("job-failed", f"{name} failed: {error}", "see cgdev check")]


def _listed(seen: Sequence[object]) -> str:
    return some([*map(str, seen)]) or "no device"


def _judge(runtime: Runtime, device: Device, outcome: trial.Outcome) -> Finding:
    name, job = runtime.name, f"in the job on {device.name}"
    if outcome.absent:
        message = f"{device.name} is not proved to compute: {name} is absent ({outcome.absent})"
        return warning("runtime-absent", message, "install it, or put it in LD_LIBRARY_PATH")
    seen = outcome.seen
    verdict = runtime.compare(seen[0], device) if seen else None
    if seen is not None and (len(seen) != 1 or (verdict and not verdict[1])):
        own = " ".join(filter(None, (device.pci, device.uuid)))
        message = f"{job} ({own}), {name} sees {_listed(seen)}"
        return fault("runtime-devices", message, VENDORS_TOOL)
    if outcome.failure:
        step = "start" if seen is None else "copy"
        return fault(
            "runtime-failed", f"{job}, {name} cannot {step}: {outcome.failure}", VENDORS_TOOL
        )
    if outcome.wrong_bytes:
        message = f"{job}, {outcome.wrong_bytes} of {trial.SIZE} bytes came back wrong"
        return fault("copy-wrong", message, f"cgdev offline {device.name} takes it out of service")
    if verdict is None:
        message = f"{job}, {name} copies to one device, but does not tell which that is"
        return warning("not-proved", message, f"a later {name} does")
    message = f"{name} sees {device.name} alone, by its {verdict[0]}, and memory comes back whole"
    return ok(PROVED, message)
