"""The Slurm that the tests run: that of a Debian suite, laid over this machine's /usr.

CGDEV_SLURM names the suite, or is "installed" for this machine's own Slurm.
"""

import os
import re
import shlex
import shutil
import sysconfig

import pytest

from support import debian
from support.tools import need

INSTALLED = "installed"
CHOSEN = os.environ.get("CGDEV_SLURM", "trixie")
PACKAGES = ("slurmd", "slurmctld", "slurm-client", "libslurm-dev")
PLUGINS = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}/slurm-wlm"
# The second mount hides the plugins of the installed release.
MOUNTS = """
mkdir -p /run/suite/changes /run/suite/work
mount -t overlay -o lowerdir={tree}/usr:/usr,upperdir=/run/suite/changes,workdir=/run/suite/work \
    usr /usr
mount --bind {tree}{plugins} {plugins}
"""


def oldest():
    """For what differs on 22.05, which is the Slurm that Debian 12 installs."""
    need("Slurm 22.05", "sh", "-c", "slurmd -V | grep -F ' 22.05.'")
    return INSTALLED


def mounts(suite=CHOSEN):
    """Shell commands that put it in place, for a guest or a mount namespace with its own /run."""
    if suite == INSTALLED:
        need("slurmd", "slurmd", "-V")
        return ""
    if not debian.is_at_hand():
        pytest.skip(f"needs Debian's apt, or CGDEV_SLURM={INSTALLED}")

    def build(tree, scratch):
        archive = debian.Archive(scratch, suite)
        # Programs such as systemd stay this machine's, and so must their private libraries.
        wanted = (p for p in archive.dependencies(*PACKAGES) if p.startswith(("lib", "slurm")))
        archive.unpack(tree, *(p for p in wanted if not re.search("perl|dbus|-shared|-bin$", p)))
        for daemon in (tree / "usr/sbin").glob("*-wlm"):
            daemon.with_name(daemon.name.removesuffix("-wlm")).symlink_to(daemon.name)
        shutil.rmtree(tree / "usr/share")

    tree = debian.cached(f"slurm-from-{suite}", build)
    return MOUNTS.format(tree=shlex.quote(str(tree)), plugins=PLUGINS)
