"""Loads NVIDIA's modules and makes their files, which the driver leaves to its first user."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from cgdev.errors import NodeFaultError
from cgdev.hardware.providers.base import Provider, ScanInput
from cgdev.hardware.providers.nvidia import procfs
from cgdev.hardware.sysroot import Sysroot
from cgdev.model.devices import DeviceNode, PciFunction
from cgdev.system import programs
from cgdev.system.files import make_directory

LOAD_SECONDS = 120


def options(root: Sysroot) -> dict[str, str]:
    return root.fields(f"{procfs.DIRECTORY}/params")


def prepare(provider: Provider, root: Sysroot, functions: list[PciFunction]) -> None:
    # Cards that are all passed through to guests, or driven by nouveau, need nothing.
    if all(root.driver(function.directory) not in (None, "nvidia") for function in functions):
        return
    if not root.majors("nvidia-uvm"):
        tool_output = _load_modules(real_machine=not root.prefix)
        root = Sysroot(root.prefix or None, root.pace)
        if not root.majors("nvidia-uvm"):
            raise NodeFaultError(f"cannot load nvidia-uvm: {tool_output}")

    parameters = options(root)
    if parameters.get("ModifyDeviceFiles") == "0":
        return  # The site makes the files itself.
    mode = int(parameters.get("DeviceFileMode", 0o666))
    owner = int(parameters.get("DeviceFileUID", 0)), int(parameters.get("DeviceFileGID", 0))
    devices = provider.discover(ScanInput(root, functions, [], thorough=False))
    nodes = [node for device in devices if device.vendor_index is not None for node in device.nodes]
    for node in dict.fromkeys(nodes + provider.control_files(root)):
        name = node.path.removeprefix("/dev/")
        # Use nvidia-modprobe's modes. Like that tool, leave DRM's and GPUDirect's files alone.
        if name.startswith("nvidia-caps/"):
            _make(root, node, 0o444, (0, 0))
        elif name.startswith("nvidia-uvm"):
            _make(root, node, 0o666, (0, 0))
        elif name.startswith("nvidia") and not name.startswith("nvidia-fs"):
            _make(root, node, mode, owner)


def _load_modules(real_machine: bool) -> str:
    """Try to load nvidia-uvm, which pulls in the core driver, and return what the tool said."""
    path = os.environ.get("PATH", programs.PATH)
    if tool := programs.find("nvidia-modprobe", path):
        command = [tool, "-u", "-c", "0"]
    elif real_machine and (tool := programs.find("modprobe", path)):
        command = [tool, "nvidia-uvm"]
    else:
        return "nvidia-modprobe is not installed"
    done = programs.run(command, LOAD_SECONDS, env=os.environ)
    return " ".join(done.errors.split()) or f"{tool} exited with status {done.status}"


def _make(root: Sysroot, node: DeviceNode, mode: int, owner: tuple[int, int]) -> None:
    if root.node(node.path) != node:
        with _replacing(root.path(node.path)) as draft:
            os.mknod(draft, stat.S_IFCHR, os.makedev(node.major, node.minor))
            os.chown(draft, *owner)
            os.chmod(draft, mode)
    # udev makes no /dev/char link for these files, but systemd and runc find a device by that link.
    with _replacing(root.path(f"/dev/char/{node.major}:{node.minor}")) as draft:
        os.symlink(os.path.relpath(node.path, "/dev/char"), draft)


@contextmanager
def _replacing(path: str) -> Iterator[str]:
    make_directory(os.path.dirname(path))
    draft = f"{path}.{os.getpid()}"
    yield draft
    os.rename(draft, path)
