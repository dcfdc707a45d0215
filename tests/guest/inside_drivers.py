"""Real vfio-pci behind QEMU's IOMMU, and real verbs and UCX over soft-RoCE."""

import json
import sys
from pathlib import Path

import pytest
from virtio_node import machine  # noqa: F401

from support import guest
from support.bench import CGDEV, run

# It does what a TPU's runtime does first, with each group, and prints the PCI ids that it reads.
READ_IDS = """
import fcntl, glob, os, struct
SET_CONTAINER, SET_IOMMU, GET_DEVICE_FD, TYPE1_V2, CONFIG = 0x3B68, 0x3B66, 0x3B6A, 3, 7 << 40
for path in glob.glob("/dev/vfio/[0-9]*"):
    cards = glob.glob(f"/sys/kernel/iommu_groups/{os.path.basename(path)}/devices/*/vfio-dev")
    for number, address in enumerate(card.split("/")[-2] for card in cards):
        try:
            if number == 0:
                group, container = os.open(path, os.O_RDWR), os.open("/dev/vfio/vfio", os.O_RDWR)
                fcntl.ioctl(group, SET_CONTAINER, struct.pack("i", container))
                fcntl.ioctl(container, SET_IOMMU, TYPE1_V2)
        except PermissionError as error:
            print(*(f"{card.split('/')[-2]} errno-{error.errno}" for card in cards), sep="\\n")
            break
        device = fcntl.ioctl(group, GET_DEVICE_FD, bytearray(address.encode() + b"\\0"))
        print(address, "%04x:%04x" % struct.unpack("<HH", os.pread(device, 4, CONFIG)))
"""
# Starts a server, and then its client as soon as the server listens on the port.
PAIR = """
port=$1; shift
"$@" > /dev/null & server=$!
until ss -ltnH | grep -q ":$port "; do kill -0 $server || exit; sleep 0.2; done
"$@" 127.0.0.1 && wait $server
"""


@pytest.fixture
def cgdev(machine, bench):  # noqa: F811
    options = [f"--config={bench.config}", f"--state-dir={bench.state}"]
    return lambda *words, status=0: run([*CGDEV, *options, *words], status, cwd="/", timeout=600)


def open_to_all(directory):
    for path in Path(directory).iterdir():
        path.chmod(0o666)


def test_a_job_reads_its_own_vfio_cards_and_is_refused_the_others(cgdev, bench):
    # Without this, setting the IOMMU fails with EPERM, which would look like a refusal.
    run(["modprobe", "vfio_iommu_type1", "allow_unsafe_interrupts=1"])
    run(["modprobe", "vfio-pci", "ids=1234:11e8"])
    open_to_all("/dev/vfio")
    bench.configure('[family.tpu]\npci = ["1234:11e8"]\nkind = "npu"\nnodes = ["iommu_group"]')
    single, pair = json.loads(cgdev("list", "--json").stdout)["devices"]
    cards = [single["pci"], *pair["details"]["functions"]]
    for name, own in (("tpu0", cards[:1]), ("tpu1", cards[1:])):
        done = cgdev("run", "--device", name, "--user=alice", sys.executable, "-ISc", READ_IDS)
        seen = dict(map(str.split, done.stdout.splitlines()))
        assert seen == {card: "1234:11e8" if card in own else "errno-1" for card in cards}


def test_verbs_and_ucx_move_data_over_the_jobs_adapter_and_no_other(cgdev, bench):
    run(["modprobe", "-a", "crc32_generic", "rdma_rxe", "ib_uverbs", "rdma_ucm", "e1000"])
    for n in range(2):
        run(["ip", "link", "set", f"eth{n}", "up"])
        run(["ip", "address", "add", f"192.0.2.{n + 1}/24", "dev", f"eth{n}"])
        run(["rdma", "link", "add", f"rxe{n}", "type", "rxe", "netdev", f"eth{n}"])
    open_to_all("/dev/infiniband")
    bench.configure("[rdma]\nexclusive = true")
    job = ("run", "--device=rxe1", "--rdma", "--user=alice", "--")
    pair = (*job, "sh", "-c", PAIR, "sh")

    assert " iters in " in cgdev(*pair, "18515", "ibv_rc_pingpong", "-drxe1", "-g1", "-n9").stdout
    refused = cgdev(*job, "ibv_rc_pingpong", "-drxe0", "-g1", status=1)
    assert "Couldn't get context for rxe0" in refused.stderr
    refused = cgdev("run", "--user=alice", "--", "ibv_rc_pingpong", "-drxe1", "-g1", status=1)
    assert "Couldn't get context for rxe1" in refused.stderr

    # Shared memory is off, or the two would not need the adapter that cgdev has named.
    ucx = (
        "env",
        "UCX_TLS=^sm",
        "UCX_LOG_LEVEL=info",
        str(guest.UCX_PERFTEST),
        "-ttag_bw",
        "-n20",
        "-w2",
    )
    said = cgdev(*pair, "13337", *ucx).stdout
    assert "Final:" in said and "rc_verbs/rxe1:1" in said and "rxe0" not in said, said
