"""One syslog line for each grant, release and rejection of a job, and for its denials."""

from __future__ import annotations

from cgdev.jobs.denials import Denial
from cgdev.state.lease import Lease

# The socket module would add a tenth to a hook's time, for nothing that is needed here.
from cgdev.system.syslog import ERROR, INFO, log


def granted(lease: Lease) -> None:
    log(INFO, f"grant {_about(lease)}{_mode(lease)}")


def rejected(job: str, user: str | None, asked: str, reason: str) -> None:
    log(ERROR, f"refusal job={job[:200]} user={user or '-'} devices={asked or '-'}: {reason}")


def denied(lease: Lease, totals: list[Denial]) -> None:
    counts = ",".join(f"{each.label}={each.count}" for each in totals)
    log(INFO, f"refused-opens job={lease.job} user={lease.user or '-'}{_mode(lease)} {counts}")


def released(lease: Lease) -> None:
    log(INFO, f"release {_about(lease)}")


def _about(lease: Lease) -> str:
    devices = ",".join(device.name for device in lease.devices)
    return f"job={lease.job} user={lease.user or '-'} devices={devices or '-'}"


def _mode(lease: Lease) -> str:
    return "" if lease.enforced else " mode=audit"
