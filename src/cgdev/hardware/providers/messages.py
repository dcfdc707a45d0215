"""Parses the drivers' messages in the kernel log. A release uses this, so it imports no provider.

Many messages contain a process's name, which the process's owner chooses. So each pattern is
anchored at the start, and ends before that name.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from cgdev.model.faults import CANNOT_START, FAILED_START, Meaning, Message

ADDRESS = r"([\da-f]{4,}:[\da-f]{2}:[\da-f]{2}(?:\.[0-7])?)"

# NVIDIA's catalogue, DCGM, NVSentinel and the DRA driver agree on these, and on no others.
XIDS = {
    13: Meaning("job", "a graphics engine exception"),
    31: Meaning("job", "a page fault"),
    43: Meaning("job", "it stopped processing a program's work"),
    48: Meaning("card", "a double-bit ECC error"),
    79: Meaning("card", "it has fallen off the bus", "isolated"),
    95: Meaning("card", "an uncontained memory error"),
    119: Meaning("card", "its system processor timed out"),
    120: Meaning("card", "its system processor failed"),
    140: Meaning("card", "an unrecovered ECC error"),
}
OTHER_XID = Meaning("unknown", "the driver reported an error")
XID = rf"NVRM: Xid \((?:PCI:)?{ADDRESS}(?: GPU-I:(\d+)(?: GPU-CI:(\d+))?)?\): (\d+),"
# The driver does not always log an Xid when a GPU falls off the bus.
GONE = (
    rf"NVRM: GPU (?:at )?{ADDRESS}(?:: GPU)? has fallen off the bus",
    rf"NVRM: The NVIDIA GPU {ADDRESS}\\x0aNVRM: \(PCI ID: [^)]*\)[a-z ]*\\x0aNVRM: fallen off",
)
# Each open of such a card fails, and logs no Xid. nvidia-smi cannot reset the card either.
NOT_STARTED = rf"NVRM: GPU {ADDRESS}: RmInitAdapter failed!"

# The tags differ between kernels, and an event's number may follow them.
AMDGPU = rf"amdgpu {ADDRESS}: (?:amdgpu: |\[drm\] |\*ERROR\* )*(?:\{{\d+\}})?"
AMDGPU_FAULTS = {
    "amdgpu-page-fault": (
        r"\[\w+\] (?:(?:no-)?retry |VMC )?page fault \(|GPU fault detected: ",
        Meaning("job", "a page fault"),
    ),
    # If the card is at fault, the reset that follows fails.
    "amdgpu-timeout": (r"ring [\w.]+ timeout, ", Meaning("job", "a queue timed out")),
    # The driver resets the card itself where that helps.
    "amdgpu-uncorrectable": (
        r"(?:socket: \d+, die: \d+,? )?[1-9]\d* (?:new )?uncorrectable hardware errors detected "
        r"in (?!total)|uncorrectable hardware error\(",
        Meaning("card", "an uncorrectable hardware error", "pre-isolated"),
    ),
    "amdgpu-bad-pages": (
        r"Saved bad pages \d+ reaches threshold",
        Meaning("card", "it has too many bad pages", "isolated"),
    ),
    "amdgpu-reset-failed": (
        r"GPU reset\(\d+\) failed",
        Meaning("card", "the driver could not reset it", "isolated"),
    ),
    "amdgpu-lost": (r"device lost from bus", Meaning("card", "it has left the bus", "isolated")),
    "amdgpu-wedged": (
        r"device wedged(?: with method \w+)?, needs recovery",
        Meaning("card", "the driver asks for its recovery"),
    ),
}


def _nvidia(text: str) -> Message | None:
    if found := re.match(XID, text):
        address, instance, compute, number = found.groups()
        part = "".join(f"/{k}{int(n)}" for k, n in (("gi", instance), ("ci", compute)) if n)
        return Message(address, f"xid-{int(number)}", XIDS.get(int(number), OTHER_XID), part)
    if found := re.match(NOT_STARTED, text):
        return Message(found[1], FAILED_START, Meaning("card", CANNOT_START, "pre-isolated"))
    found = re.match(GONE[0], text) or re.match(GONE[1], text)
    return Message(found[1], "xid-79", XIDS[79]) if found else None


def _amd(text: str) -> Message | None:
    if start := re.match(AMDGPU, text):
        for code, (pattern, meaning) in AMDGPU_FAULTS.items():
            if re.match(pattern, text[start.end() :]):
                return Message(start[1], code, meaning)
    return None


# For each family: the prefix of its log records, and the function that parses a record.
READERS: dict[str, tuple[str, Callable[[str], Message | None]]] = {
    "nvidia": ("NVRM: ", _nvidia),
    "amd": ("amdgpu ", _amd),
}
