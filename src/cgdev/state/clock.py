"""A clock that never jumps within a boot, for every duration that the state files measure.

Its time is the uptime plus the boot's date, as the first holder of the lock computed that date. So
its values are comparable with the wall-clock times that earlier boots and releases have stored.
"""

import time

from cgdev.state import lock
from cgdev.system import cache
from cgdev.system.files import boot_id


def now(directory: str) -> float:
    return booted(directory) + since_boot()


def booted(directory: str) -> float:
    path, boot = f"{directory}/clock.json", boot_id()
    cached = cache.load(path, boot)
    if isinstance(cached, float):
        return cached
    date = time.time() - since_boot()
    if lock.is_held():
        cache.save(path, boot, date)
    return date


def since_boot() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)
