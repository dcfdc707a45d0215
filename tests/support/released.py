"""Puts a node back as a release left it: its files, and its jobs' cgroups with their filters."""

import json
import os
import struct
import sys
import time
from pathlib import Path

from cgdev.cgroups import filters, mounts, v1, v2
from cgdev.model.whitelist import Rule, Whitelist
from cgdev.system import processes
from cgdev.system.files import boot_id

DATA = Path(__file__).parents[1] / "released"
FORMAT_1, FORMAT_2 = "e781d16", "5fdecf4"


def text(bench, name, release=FORMAT_1):
    content = (DATA / release / name).read_text()
    values = {"HOME": bench.directory, "PARENT": bench.parent, "PYTHON": sys.executable}
    for mark, value in {**values, "BOOT": boot_id()}.items():
        content = content.replace(f"@{mark}@", str(value))
    return content


def install(bench, name, path):
    path.write_text(text(bench, f"hooks/{name}", FORMAT_2))
    path.chmod(0o755)
    return path


def copy_state(bench, folder, release=FORMAT_1):
    top = DATA / release
    for path in (path for path in (top / folder).rglob("*") if path.is_file()):
        copy = bench.state / path.relative_to(top / folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(text(bench, path.relative_to(top), release))


def restore_jobs(bench, pids, release):
    """`pids` has a process for each job that had one. It is moved into the job's last cgroup."""
    copy_state(bench, "jobs", release)
    ledger = json.loads((bench.state / "leases.json").read_text())
    mount = mounts.containing(str(bench.parent)).identity()
    for lease in ledger["leases"]:
        for cgroup in lease["cgroups"]:
            os.makedirs(cgroup["path"], exist_ok=True)
            inode = cgroup["inode"] and os.stat(cgroup["path"]).st_ino
            cgroup.update(version=bench.version, mount=mount, inode=inode)
        _confine(lease, release)
        lease["granted"] = time.time()
        if pid := pids.get(lease["job"]):
            Path(lease["cgroups"][-1]["path"], "cgroup.procs").write_text(str(pid))
            process = processes.find(pid)._asdict()
            lease["keeper"] = lease["keeper"] and process
            lease["joined"] = lease["joined"] and [process]
    for name in ("leases.json", "leases-twin.json"):
        (bench.state / name).write_text(json.dumps(ledger))


def _confine(lease, release):
    if lease["cgroups"][0]["version"] == 1:
        for cgroup in lease["cgroups"]:
            v1.apply(cgroup["path"], Whitelist(map(Rule.parse, lease["rules"])))
        return
    code = bytes.fromhex(json.loads((DATA / release / "programs.json").read_text())[lease["job"]])
    descriptor = filters.new_counts()
    code = code.replace(struct.pack("<I", 0x7777), struct.pack("<I", descriptor))
    for cgroup in lease["cgroups"]:
        v2.apply(cgroup["path"], code, "cgdev")
    os.close(descriptor)
