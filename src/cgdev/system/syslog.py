"""Writes to syslog without ever waiting for it."""

from __future__ import annotations

import _socket
import os

from cgdev.errors import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    pass


SOCKET = "/dev/log"
DAEMON = 3 << 3
ERROR, WARNING, INFO = 3, 4, 6
LONGEST_LINE = 2000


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
