"""The bpf(2) commands that device programs need. Each raises OSError as the kernel does.

The layouts are those of union bpf_attr, which are the same on every architecture.
"""

from __future__ import annotations

import errno
import os
import resource
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from cgdev._linux import ffi, lib

MAP_CREATE, MAP_LOOK_UP, MAP_NEXT_KEY, MAP_GET_FD_BY_ID = 0, 1, 4, 14
PROG_LOAD, PROG_ATTACH, PROG_DETACH, PROG_GET_FD_BY_ID, PROG_QUERY = 5, 8, 9, 13, 16
OBJ_PIN, OBJ_GET, OBJ_GET_INFO = 6, 7, 15
HASH_MAP = 1
DEVICE_PROGRAM, DEVICE_HOOK = 15, 6
ALLOW_OVERRIDE, ALLOW_MULTI, REPLACE = 1, 2, 4
QUERY_EFFECTIVE = 1
# Kernels 6.17 to 7.1 write past the end of a short query, and all accept trailing zeros.
ATTRIBUTE_BYTES = 256
MOST_PROGRAMS = 4096
LOAD_TRIES = 10


class Program(NamedTuple):
    id: int
    name: str
    # A hash of the program's instructions.
    tag: bytes
    map_id: int | None


def _call(command: int, layout: str, *fields: object) -> tuple[int, bytes]:
    attributes = ffi.new("char[]", ATTRIBUTE_BYTES)
    struct.pack_into(f"={layout}", ffi.buffer(attributes), 0, *fields)
    result = lib.cgdev_bpf(command, attributes, ATTRIBUTE_BYTES)
    if result < 0:
        number = ffi.errno
        raise OSError(number, os.strerror(number))
    return result, ffi.buffer(attributes)[:]


def _address(buffer: Any) -> int:
    return int(ffi.cast("uintptr_t", buffer))


def load(code: bytes, name: str) -> int:
    try:
        return _with_memlock_raised(lambda: _load(code, name, None))
    except OSError as error:
        # Asking for the verifier's log fails even a good program if the buffer is too small. So ask
        # only after a failure, and keep only the log's last lines.
        log = ffi.new("char[]", 1 << 20)
        try:
            os.close(_load(code, name, log))
        except OSError:
            last_lines = ffi.string(log).decode(errors="replace").splitlines()[-2:]
            if last_lines and error.errno in (errno.EINVAL, errno.EACCES, errno.E2BIG):
                error.strerror = f"{error.strerror}; the verifier says: {'; '.join(last_lines)}"
        raise


def _with_memlock_raised(create: Callable[[], int]) -> int:
    """Before Linux 5.11 programs and maps count against RLIMIT_MEMLOCK, and the error is EPERM."""
    try:
        return create()
    except PermissionError:
        pass

    limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    try:
        try:
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
        except (ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (limits[1], limits[1]))
        return create()
    finally:
        # The job may inherit this process's limits.
        resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)


def _load(code: bytes, name: str, log: Any) -> int:
    instructions, licence = ffi.new("char[]", code), ffi.new("char[]", b"Apache-2.0")
    program = DEVICE_PROGRAM, len(code) // 8, _address(instructions), _address(licence)
    logging = (0, 0, 0) if log is None else (1, len(log), _address(log))
    tries_left = LOAD_TRIES
    while True:
        try:
            return _call(PROG_LOAD, "IIQQIIQ8x16s", *program, *logging, name.encode())[0]
        except BlockingIOError:
            # The verifier gives up with EAGAIN whenever a signal is pending.
            tries_left -= 1
            if not tries_left:
                raise


def attach(cgroup: int, program: int, flags: int = ALLOW_MULTI, replaced: int = 0) -> None:
    _call(PROG_ATTACH, "IIIII", cgroup, program, DEVICE_HOOK, flags, replaced)


def detach(cgroup: int, program: int) -> None:
    _call(PROG_DETACH, "III", cgroup, program, DEVICE_HOOK)


def query(cgroup: int, effective: bool = False) -> tuple[list[int], int]:
    """The ids and the attach flags of a cgroup's own programs, or the ids of all that it runs."""
    ids = ffi.new("uint32_t[]", MOST_PROGRAMS)
    which = QUERY_EFFECTIVE if effective else 0
    _, reply = _call(PROG_QUERY, "IIIIQI", cgroup, DEVICE_HOOK, which, 0, _address(ids), len(ids))
    flags, count = struct.unpack_from("=12xI8xI", reply)
    return list(ids[0:count]), flags


def open_program(program_id: int) -> int:
    return _call(PROG_GET_FD_BY_ID, "I", program_id)[0]


def describe(program: int) -> Program:
    info, map_id = ffi.new("char[]", 80), ffi.new("uint32_t *")
    struct.pack_into("=52xIQ", ffi.buffer(info), 0, 1, _address(map_id))
    _call(OBJ_GET_INFO, "IIQ", program, len(info), _address(info))
    program_id, tag, name = struct.unpack("=4xI8s48x16s", ffi.buffer(info))
    return Program(program_id, name.rstrip(b"\0").decode(errors="replace"), tag, map_id[0] or None)


def create_map(key_bytes: int, value_bytes: int, entries: int, name: str) -> int:
    fields = HASH_MAP, key_bytes, value_bytes, entries, name.encode()
    return _with_memlock_raised(lambda: _call(MAP_CREATE, "IIII12x16s", *fields)[0])


def open_map(map_id: int) -> int:
    return _call(MAP_GET_FD_BY_ID, "I", map_id)[0]


def map_items(descriptor: int, key_bytes: int, value_bytes: int) -> list[tuple[bytes, bytes]]:
    """The entries of a map. This is correct only for a map whose entries are never deleted."""
    key, value = ffi.new("char[]", key_bytes), ffi.new("char[]", value_bytes)
    items: list[tuple[bytes, bytes]] = []
    while True:
        try:
            _call(MAP_NEXT_KEY, "I4xQQ", descriptor, _address(key) if items else 0, _address(key))
        except FileNotFoundError:
            return items
        _call(MAP_LOOK_UP, "I4xQQ", descriptor, _address(key), _address(value))
        items.append((ffi.buffer(key)[:], ffi.buffer(value)[:]))


def pin(descriptor: int, path: str) -> None:
    name = ffi.new("char[]", os.fsencode(path))
    _call(OBJ_PIN, "QI", _address(name), descriptor)


def open_pinned(path: str) -> int:
    name = ffi.new("char[]", os.fsencode(path))
    return _call(OBJ_GET, "Q", _address(name))[0]
