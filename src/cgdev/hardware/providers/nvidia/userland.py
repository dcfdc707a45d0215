"""The driver's libraries and tools, which must be of the kernel module's own version."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from cgdev.errors import warn
from cgdev.hardware.providers.nvidia import procfs
from cgdev.hardware.sysroot import Sysroot

# The second directory is where NVIDIA's driver container puts the libraries.
TOPS = ("", "/run/nvidia/driver")
DIRECTORIES = (
    *(f"/usr/lib/{machine}-linux-gnu" for machine in ("x86_64", "aarch64", "powerpc64le")),
    *("/usr/lib64", "/usr/lib"),
)
CORE = ("libcuda.so.1", "libnvidia-ml.so.1")
# A library is the driver's if its name ends in the driver's version, or starts with one of these.
ALWAYS = ("libcuda.so", "libcudadebugger.so", "libnvcuvid.so", "libnvidia-")
NEVER = ("libnvidia-container",)
OTHER_FILES = (
    *("/usr/bin/nvidia-smi", "/usr/bin/nvidia-debugdump", "/usr/bin/nvidia-cuda-mps-*"),
    *("/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket"),
    *("/usr/share/nvidia/nvoptix.bin", "/usr/share/glvnd/egl_vendor.d/10_nvidia.json"),
    *("/usr/share/vulkan/icd.d/nvidia_icd*.json", "/etc/vulkan/icd.d/nvidia_icd*.json"),
)
# CUDA's images look here. Using the host's directory would put its other libraries first too.
IN_CONTAINERS = "/usr/local/nvidia/lib64"


def _is_version(word: str) -> bool:
    return "." in word and word.replace(".", "").isdecimal()


def module_version(root: Sysroot) -> str | None:
    first_line = (root.text(f"{procfs.DIRECTORY}/version") or "").partition("\n")[0]
    return next(filter(_is_version, first_line.split()), None)


def _version_of(root: Sysroot, path: str) -> str | None:
    target = root.resolve(path)
    version = target.rpartition(".so.")[2]
    return version if _is_version(version) and root.exists(target) else None


def _versions(root: Sysroot, name: str, tops: Iterable[str] = TOPS) -> Iterator[str]:
    paths = (f"{top}{directory}/{name}" for top in tops for directory in DIRECTORIES)
    return filter(None, (_version_of(root, path) for path in paths))


def mismatch(root: Sysroot) -> str | None:
    """A message if an upgrade has replaced the libraries while the old module is still loaded."""
    if (module := module_version(root)) is None:
        return None
    for name in CORE:
        if module in _versions(root, name) or not (found := next(_versions(root, name), None)):
            continue
        # A site may keep the matching libraries elsewhere, so search the linker's cache too.
        paths = (root.text("/etc/ld.so.cache") or "").split("\0")
        if module not in (_version_of(root, p) for p in paths if p.endswith(f"/{name}")):
            return (
                f"the driver's module is version {module}, but its libraries are {found}; "
                "reload the module, or reboot"
            )
    return None


def for_containers(root: Sysroot) -> dict[str, str]:
    """The files on the host, by their paths in a container."""
    versions, mounts = {module_version(root)} - {None}, dict[str, str]()
    matching = [top for top in TOPS if not versions.isdisjoint(_versions(root, CORE[0], [top]))]
    for top in matching or TOPS:
        for path in (path for pattern in OTHER_FILES for path in root.glob(top + pattern)):
            if root.exists(path):
                mounts.setdefault(path.removeprefix(top), path)
        for directory in (top + each for each in DIRECTORIES):
            for path in root.glob(f"{directory}/lib*.so*"):
                name = os.path.basename(path)
                is_listed = name.startswith(ALWAYS) and not name.startswith(NEVER)
                if (is_listed and root.exists(path)) or _version_of(root, path) in versions:
                    mounts.setdefault(f"{IN_CONTAINERS}/{name}", path)
    if IN_CONTAINERS not in map(os.path.dirname, mounts):
        warn("NVIDIA's libraries were not found, so a container must bring its own")
    return mounts
