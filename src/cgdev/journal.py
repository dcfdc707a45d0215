"""One syslog line for each grant, release and refusal of a scheduler's job, and for each fault."""

from __future__ import annotations

# The socket module would add a tenth to a hook's time, for nothing that is needed here.
import _socket
import os

from cgdev.errors import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cgdev.ledger import Lease
    from cgdev.refusals import Refusal

SOCKET = "/dev/log"
DAEMON = 3 << 3
ERROR, WARNING, INFO = 3, 4, 6
LONGEST_LINE = 2000


def granted(lease: Lease) -> None:
    log(INFO, f"grant {_about(lease)}{' mode=audit' * (lease.rules is None)}")


def released(lease: Lease) -> None:
    log(INFO, f"release {_about(lease)}")


def refused(job: str, user: str | None, asked: str, reason: str) -> None:
    log(ERROR, f"refusal job={job} user={user or '-'} devices={asked or '-'}: {reason}")


def refusals(lease: Lease, totals: list[Refusal]) -> None:
    counts = ",".join(f"{each.label}={each.count}" for each in totals)
    mode = " mode=audit" * (lease.rules is None)
    log(INFO, f"refused-opens job={lease.job} user={lease.user or '-'}{mode} {counts}")


def _about(lease: Lease) -> str:
    devices = ",".join(device.name for device in lease.devices)
    return f"job={lease.job} user={lease.user or '-'} devices={devices or '-'}"


def log(level: int, message: str) -> None:
    """syslog(3) waits for a daemon that has stopped reading. A job's start must not."""
    line = f"<{DAEMON | level}>cgdev[{os.getpid()}]: {printable(message)[:LONGEST_LINE]}"
    try:
        channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        try:
            channel.sendto(line.encode(), _socket.MSG_DONTWAIT, SOCKET)
        finally:
            channel.close()
    except OSError:
        pass  # The line is lost, and the job goes on.
