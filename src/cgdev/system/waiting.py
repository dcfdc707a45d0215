"""The one back-off loop."""

import os
import time
from collections.abc import Iterator

from cgdev.system import signals


def attempts(seconds: float, first_pause: float, longest_pause: float) -> Iterator[float]:
    """Yields the seconds that are left: at once, and then after longer and longer pauses."""
    deadline = time.monotonic() + seconds
    pause = first_pause
    yield seconds
    while (left := deadline - time.monotonic()) > 0:
        # Uneven, so that a thousand nodes do not all come back at a restarted server in step.
        time.sleep(min(left, pause * (0.5 + os.urandom(1)[0] / 255)))
        signals.checkpoint()
        pause = min(2 * pause, longest_pause)
        yield deadline - time.monotonic()
