"""The numbers and offsets in cgroups/bpf.py, against the kernel's headers for each architecture."""

import shutil
import subprocess

import pytest

from cgdev.cgroups import bpf, program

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
# Where the layouts in bpf.py put each field that follows padding or has 64 bits.
OFFSETS = {
    "union bpf_attr": {
        "map_name": 28,
        "key": 8,
        "next_key": 16,
        "insns": 8,
        "license": 16,
        "log_buf": 32,
        "prog_name": 48,
        "bpf_fd": 8,
        "replace_bpf_fd": 16,
        "query.attach_flags": 12,
        "query.prog_ids": 16,
        "query.prog_cnt": 24,
        "info.info": 8,
    },
    "struct bpf_prog_info": {"id": 4, "tag": 8, "nr_map_ids": 52, "map_ids": 56, "name": 64},
    "struct bpf_cgroup_dev_ctx": {"major": 4, "minor": 8},
}


@pytest.mark.parametrize("compiler", ["cc", "aarch64-linux-gnu-gcc", "powerpc64le-linux-gnu-gcc"])
def test_the_bpf_calls_layouts(compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    claims = [f"{name} == {value}" for name, value in NUMBERS.items()]
    for kind, fields in OFFSETS.items():
        claims += [f"__builtin_offsetof({kind}, {name}) == {at}" for name, at in fields.items()]
    source = "#include <linux/bpf.h>\n" + "".join(f'_Static_assert({c}, "{c}");\n' for c in claims)
    command = [compiler, "-fsyntax-only", "-xc", "-"]
    done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
