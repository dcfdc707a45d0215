"""Device files that share a major with accelerators without being one, such as the console's card0.

A job is denied a whole major, so that files made later stay denied. These files are then allowed
one by one, and only if they are known not to belong to an accelerator.
"""

from cgdev.hardware.providers import vfio
from cgdev.hardware.providers.base import DRM_MAJOR, INFINIBAND_MAJOR, drm_files, verbs_files
from cgdev.hardware.sysroot import Sysroot
from cgdev.model.devices import DeviceNode, PciFunction

MISC_MAJOR = 10
FRAMEBUFFER = "/sys/devices/platform/simple-framebuffer.0"


def find(root: Sysroot, unclaimed: list[PciFunction], withheld: set[int]) -> list[DeviceNode]:
    """`unclaimed` holds the functions that no job leases, shared adapters among them."""
    nodes = []
    if DRM_MAJOR in withheld:
        for function in unclaimed:
            if function.class_id >> 8 in (0x03, 0x12):
                nodes += drm_files(root, function.directory)
        nodes += drm_files(root, FRAMEBUFFER)
    if INFINIBAND_MAJOR in withheld:
        for directory in (f.directory for f in unclaimed if f.class_id >> 8 in (0x02, 0x0C)):
            nodes += verbs_files(root, directory)
            management = f"{directory}/infiniband_mad"
            nodes += root.class_files(management, "/dev/infiniband", "umad", "issm")
    if not withheld.isdisjoint(root.majors(*vfio.DRIVERS)):
        for function in unclaimed:
            nodes += [] if vfio.fault(root, function) else vfio.files(root, function)
    if MISC_MAJOR in withheld:
        # A site's family can have its device files here, beside fuse, kvm and tun.
        registered = {int(minor) for minor in root.fields("/proc/misc", None)}
        nodes += [DeviceNode("", MISC_MAJOR, minor) for minor in {*range(256), *registered}]
    return [node for node in nodes if node.major in withheld]


def consoles(root: Sysroot, unclaimed: list[PciFunction]) -> list[DeviceNode]:
    """The files of the chips that only drive a screen, such as a BMC's. None has a render node."""
    chips = [function.directory for function in unclaimed if function.class_id >> 8 == 0x03]
    files = (drm_files(root, directory) for directory in (*chips, FRAMEBUFFER))
    return [nodes[0] for nodes in files if nodes and "renderD" not in nodes[0].path]
