"""Debian's packages, unpacked into the tests' cache. Nothing is installed on this machine."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "cgdev-tests")
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
SETTINGS = """
Dir::Etc::SourceList "{work}/sources.list"; Dir::Etc::SourceParts "-"; Dir::Cache "{work}/cache";
Dir::State::Lists "{work}/lists"; Dir::State::Status "{work}/status"; APT::Sandbox::User "root";
APT::Install-Recommends "false"; Debug::NoLocking "true";
"""


def cached(name, build):
    """The directory that `build(directory, scratch)` has filled, in this run or an earlier one."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (CACHE / name).exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                (result := Path(scratch, "result")).mkdir()
                build(result, Path(scratch))
                result.rename(CACHE / name)
    return CACHE / name


def is_at_hand():
    return bool(shutil.which("apt-get")) and os.path.exists(KEYRING)


class Archive:
    """An apt of its own, which uses this machine's mirrors and believes nothing installed."""

    def __init__(self, work, suite=None):
        """With no `suite`, it is this machine's release, with the non-free packages too."""
        self._work, self._debs = work, work / "cache/archives"
        for directory in (work / "lists/partial", self._debs / "partial"):
            directory.mkdir(parents=True)
        query = ["apt-get", "indextargets", "--format", "$(LABEL) $(REPO_URI) $(RELEASE)"]
        listed = subprocess.check_output([*query, "Origin: Debian"], text=True)
        sources = sorted({tuple(line.split()) for line in listed.splitlines()})
        assert sources, "apt knows no Debian mirror; run apt-get update"
        lines = [f"{uri} {release} main contrib non-free" for _, uri, release in sources]
        if suite:
            lines = [f"{uri} {suite} main" for label, uri, _ in sources if label == "Debian"][:1]
        text = "".join(f"deb [signed-by={KEYRING}] {line}\n" for line in lines)
        (work / "sources.list").write_text(text)
        (work / "status").touch()
        (work / "apt.conf").write_text(SETTINGS.format(work=work))
        self._run("apt-get", "-qq", "update")

    def _run(self, program, *words):
        command = [program, "-c", self._work / "apt.conf", *words]
        return subprocess.check_output(command, cwd=self._debs, text=True)

    def version(self, package):
        shown = self._run("apt-cache", "show", "--no-all-versions", package)
        return shown.partition("\nVersion: ")[2].split()[0]

    def dependencies(self, *packages):
        """The names of the packages, and of all that they need."""
        plan = self._run("apt-get", "--simulate", "install", *packages)
        return [line.split()[1] for line in plan.splitlines() if line.startswith("Inst ")]

    def unpack(self, tree, *packages):
        self._run("apt-get", "-qq", "download", *packages)
        for deb in self._debs.glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", deb, tree], check=True)
            deb.unlink()
