"""Another owner's device filter on a scratch cgroup, as systemd's or Slurm's would be."""

import os

from cgdev.cgroups import bpf, program, v2
from cgdev.model.whitelist import Rule, Whitelist


def refuse(cgroup, version, major, minor, flags=bpf.ALLOW_MULTI, name="foreign"):
    """Refuse one character device, and allow all else."""
    if version == 1:
        (cgroup / "devices.deny").write_text(f"c {major}:{minor} rwm")
        return
    rules = [f"c 0-{major - 1}:*", f"c {major + 1}-4095:*", "b *:*"]
    rules += [f"c {major}:{other}" for other in range(256) if other != minor]
    filter_ = bpf.load(program.assemble(Whitelist(map(Rule.parse, rules))), name)
    directory = os.open(cgroup, os.O_RDONLY)
    try:
        bpf.attach(directory, filter_, flags)
    finally:
        os.close(directory)
        os.close(filter_)


def names(cgroup):
    return sorted(each.name for each in v2.programs(cgroup))
