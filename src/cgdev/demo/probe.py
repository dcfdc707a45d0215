"""The demo's job: it asks the kernel which nodes it may open, and prints the answers as JSON.

access(2) meets the same cgroup check as open(2), and never reaches a driver.
"""

from __future__ import annotations

import errno
import json
import os
import sys

from cgdev._linux import ffi, lib


def answer(path: str) -> str:
    if lib.access(os.fsencode(path), os.R_OK | os.W_OK) == 0:
        return "open"
    return errno.errorcode[ffi.errno]


if __name__ == "__main__":
    # The first line says that it has joined its job. It then stays until it is released.
    if sys.stdin.readline():
        print(json.dumps([answer(path) for path in sys.argv[1:]]), flush=True)
        sys.stdin.readline()
