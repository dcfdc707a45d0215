"""A time of day that nothing steps within a boot, for every span that the state files measure.

It is the time since the boot, added to the boot's date as the lock's first holder saw it. So its
values compare with those of the wall clock that earlier boots and releases have stored.
"""

import time

from cgdev.state import lock
from cgdev.system import cache
from cgdev.system.files import boot_id


def now(directory: str) -> float:
    return booted(directory) + since_boot()


def booted(directory: str) -> float:
    path, boot = f"{directory}/clock.json", boot_id()
    kept = cache.load(path, boot)
    if isinstance(kept, float):
        return kept
    date = time.time() - since_boot()
    if lock.is_held():
        cache.save(path, boot, date)
    return date


def since_boot() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)
