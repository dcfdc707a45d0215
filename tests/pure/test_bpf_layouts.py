"""The numbers and offsets in cgroups/bpf.py, against the kernel's headers for each architecture."""

import itertools
import struct
import subprocess
from types import SimpleNamespace

import pytest

from cgdev.cgroups import bpf, program
from support.tools import need_compiler

NUMBERS = {
    "BPF_MAP_CREATE": bpf.MAP_CREATE,
    "BPF_MAP_LOOKUP_ELEM": bpf.MAP_LOOK_UP,
    "BPF_MAP_GET_NEXT_KEY": bpf.MAP_NEXT_KEY,
    "BPF_MAP_GET_FD_BY_ID": bpf.MAP_GET_FD_BY_ID,
    "BPF_OBJ_GET_INFO_BY_FD": bpf.OBJ_GET_INFO,
    "BPF_MAP_TYPE_HASH": bpf.HASH_MAP,
    "BPF_PROG_TYPE_CGROUP_DEVICE": bpf.DEVICE_PROGRAM,
    "BPF_CGROUP_DEVICE": bpf.DEVICE_HOOK,
    "BPF_FUNC_get_current_uid_gid": program.CURRENT_UID,
    **{f"BPF_{name}": getattr(bpf, name) for name in dir(bpf) if name.startswith("PROG_")},
    **{f"BPF_{name}": getattr(bpf, name) for name in ("OBJ_PIN", "OBJ_GET")},
    **{
        f"BPF_F_{name}": getattr(bpf, name) for name in ("ALLOW_MULTI", "ALLOW_OVERRIDE", "REPLACE")
    },
}
# Arguments that stand out among the bytes of a call. Pointers count up from FIRST.
A, B, C, D, FIRST = 0x0A0A0A01, 0x0B0B0B01, 0x0C0C0C01, 0x0D0D0D01, 0x7E7E7E7E_7E7E7E21
ATTRIBUTES, INFO = "union bpf_attr", "struct bpf_prog_info"


def numbered(size):
    """An answer in which each word holds its own offset."""
    return struct.pack(f"={size // 4}I", *range(0, size, 4))


def offsets(monkeypatch):
    """Where bpf.py really puts and reads each field, seen by standing in for the system call."""
    sent, buffers, infos = [], [], []

    def system_call(command, attributes, size):
        sent.append(bpf.ffi.buffer(attributes)[:])
        bpf.ffi.memmove(attributes, numbered(size), size)
        if command == bpf.OBJ_GET_INFO:
            infos.append(bpf.ffi.buffer(buffers[-1])[:])
            bpf.ffi.memmove(buffers[-1], numbered(len(buffers[-1])), len(buffers[-1]))
        bpf.ffi.errno = 2
        return -1 if command == bpf.MAP_NEXT_KEY and len(sent) == 3 else 0

    def place(content, value):
        packed = (
            value if isinstance(value, bytes) else struct.pack("=Q" if value >> 32 else "=I", value)
        )
        assert content.count(packed) == 1, value
        return content.index(packed)

    def call(function, *arguments, **fields):
        sent.clear()
        pointers = itertools.count(FIRST)
        monkeypatch.setattr(bpf, "_address", lambda each: buffers.append(each) or next(pointers))
        result = function(*arguments)
        for name, value in fields.items():
            found[ATTRIBUTES, name.replace("__", "."), function] = place(sent[-1], value)
        return result

    found = {}
    monkeypatch.setattr(bpf, "lib", SimpleNamespace(cgdev_bpf=system_call))
    log = bpf.ffi.new("char[]", 0x7701)
    program_fields = {"prog_type": bpf.DEVICE_PROGRAM, "insn_cnt": 0x5501, "prog_name": b"NAME"}
    pointers = {"insns": FIRST, "license": FIRST + 1, "log_buf": FIRST + 2, "log_size": len(log)}
    call(bpf._load, bytes(8 * 0x5501), "NAME", log, **program_fields, **pointers)
    target = {"target_fd": A, "attach_bpf_fd": B, "attach_type": bpf.DEVICE_HOOK}
    call(bpf.attach, A, B, C, D, **target, attach_flags=C, replace_bpf_fd=D)
    call(bpf.detach, A, B, **target)
    call(bpf.create_map, A, B, C, "NAME", key_size=A, value_size=B, max_entries=C, map_name=b"NAME")
    call(bpf.map_items, A, 4, 4, map_fd=A, key=FIRST + 3, next_key=FIRST + 4)
    found[ATTRIBUTES, "key", "look up"] = place(sent[1], FIRST + 1)
    found[ATTRIBUTES, "value", "look up"] = place(sent[1], FIRST + 2)
    call(bpf.pin, A, "/path", pathname=FIRST, bpf_fd=A)
    asked = {"query__target_fd": A, "query__prog_ids": FIRST, "query__prog_cnt": bpf.MOST_PROGRAMS}
    ids, flags = call(bpf.query, A, **asked, query__attach_type=bpf.DEVICE_HOOK)
    found[ATTRIBUTES, "query.prog_cnt", "reply"] = len(ids)
    found[ATTRIBUTES, "query.attach_flags", "reply"] = flags
    described = call(bpf.describe, A, info__bpf_fd=A, info__info=FIRST + 1)
    for name, offset in {
        "nr_map_ids": place(infos[0].replace(struct.pack("=Q", FIRST), bytes(8)), 1),
        "map_ids": place(infos[0], FIRST),
        "id": described.id,
        "tag": struct.unpack("=I4x", described.tag)[0],
        "name": ord(described.name.lstrip("\0")[0]),
    }.items():
        found[INFO, name, "reply"] = offset
    for code, _, offset, _ in struct.iter_unpack("=BBhI", b"".join(program._request()[-2:])):
        assert code == program.LOAD_WORD
        name = "minor" if ("struct bpf_cgroup_dev_ctx", "major", "") in found else "major"
        found["struct bpf_cgroup_dev_ctx", name, ""] = offset
    return found


@pytest.mark.parametrize("compiler", ["cc", "aarch64-linux-gnu-gcc", "powerpc64le-linux-gnu-gcc"])
def test_the_bpf_calls_layouts(compiler, monkeypatch):
    need_compiler("linux/bpf.h", compiler=compiler)
    claims = [f"{name} == {value}" for name, value in NUMBERS.items()]
    for (kind, name, _), offset in offsets(monkeypatch).items():
        claims.append(f"__builtin_offsetof({kind}, {name}) == {offset}")
    source = "#include <linux/bpf.h>\n" + "".join(f'_Static_assert({c}, "{c}");\n' for c in claims)
    command = [compiler, "-fsyntax-only", "-xc", "-"]
    done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
