"""A stand-in card whose node really opens, as it has the numbers of /dev/fuse."""

import os

import pytest

# cgdev finds every holder on the machine, so tests that open the card must not run side by side.
ALONE = pytest.mark.xdist_group("fuse")
CONFIG = '[family.card]\npci = ["1234:0001"]\nnodes = ["/dev/card{index}"]\n'


def add(bench, config=""):
    bench.configure(config + CONFIG)
    bench.machine.pci("0000:50:00.0", "1234:0001", 0x1200)
    return bench.machine.node("card0", 10, 229)


def hold(process, node, flags=os.O_RDWR):
    if process.ask("hold", node, flags) != "ok":
        pytest.skip("needs the fuse driver, and a temporary directory that allows devices")
