"""An adapter is a real executable here. It gives the right replies, and then each wrong one."""

import json
import shutil

import pytest
from bundles import Bundle

import cgdev
from cgdev.demo.machine import DAVINCI, DAVINCI_MANAGER
from cgdev.hardware.providers.external import protocol
from cgdev.state import lock
from support import scratch
from support.bench import run
from support.marks import only_v2

pytestmark = only_v2
LIB = "/usr/local/Ascend/driver/lib64"
SCRIPT = """#!/bin/sh
cd "$(dirname "$0")"
echo "$*" >>calls
flock -n state/lock true || echo "under the lock" >>calls
cat >"$1.request"
if [ -e "$1.sh" ]; then . "./$1.sh"; fi
exec cat "$1.json"
"""


def node_entry(name, major, minor):
    paths = dict.fromkeys(("host_path", "container_path"), f"/dev/{name}")
    return {**paths, "type": "c", "major": major, "minor": minor, "permissions": "rwm"}


def mount_entry(path):
    return {
        "source": path,
        "destination": path,
        "type": "bind",
        "options": ["nosuid", "bind", "ro"],
    }


class Adapter:
    """It sees chips 1 to 3, so each one's logic id is not its physical id."""

    def __init__(self, kernel, lines=""):
        self.kernel, self.home = kernel, kernel.directory
        for path in (f"{LIB}/driver/libhal.so", "/usr/lib64/libextra.so", "/etc/shadow"):
            kernel.machine.write(path[1:], "")
        groups = [{"path": [LIB, "/usr/lib64/libextra*"]}, {"path": ["/etc/*"], "type": "UB"}]
        self.profile = self.home / "mounts.json"
        self.profile.write_text(json.dumps({"default": groups}))
        self.path = self.home / "adapter"
        self.path.write_text(SCRIPT)
        self.path.chmod(0o755)
        kernel.configure(
            f'[adapter.vendor]\npath = "{self.path}"\nprofile = "{self.home}/mounts.json"\n{lines}'
        )
        common = {"product_model": "ascend910b3", "runtime_family": "Ascend910", "healthy": True}
        self.replies = {
            "version": {},
            "discover": {
                "devices": [
                    {
                        "scheduler_id": n,
                        "logic_id": n,
                        "physical_id": n + 1,
                        "stable_id": f"DIE-{n}",
                        **common,
                    }
                    for n in range(3)
                ]
            },
            "edits": {
                "devices": [node_entry("davinci2", DAVINCI, 2)],
                "shared_devices": [node_entry("davinci_manager", DAVINCI_MANAGER, 0)],
                "mounts": [mount_entry(LIB)],
                "env": {
                    "LD_LIBRARY_PATH": f"{LIB}/driver",
                    "ASCEND_RT_VISIBLE_DEVICES": "1",
                    "ASCEND_DOCKER_RUNTIME": "True",
                },
            },
        }
        for reply in self.replies.values():
            reply.update(schema_version=1, provider_version="v1")
        self.save()

    def save(self):
        for verb, reply in self.replies.items():
            (self.home / f"{verb}.json").write_text(json.dumps(reply))

    def calls(self):
        return (self.home / "calls").read_text().splitlines()


@pytest.mark.parametrize("later_revision", [False, True], ids=["first", "with-device_node_id"])
def test_an_adapter_lists_devices_that_are_leased_confined_and_put_in_a_bundle(
    kernel, later_revision
):
    adapter, bundle = Adapter(kernel), Bundle(kernel.directory)
    for entry in adapter.replies["discover"]["devices"] if later_revision else ():
        entry["device_node_id"] = entry["physical_id"]
    adapter.save()
    npus = [
        (d.name, d.uuid, d.pci, d.nodes[0].path) for d in kernel.node.devices() if d.kind == "npu"
    ]
    assert npus[1:] == [
        ("npu1", "DIE-1", "0000:c2:00.0", "/dev/davinci2"),
        ("npu2", "DIE-2", "0000:02:00.0", "/dev/davinci3"),
    ]
    job = kernel.start("7", devices="DIE-1")
    assert job.opens(kernel.machine) == {"davinci2", "davinci_manager", "devmm_svm", "hisi_hdc"}
    job.job.oci(bundle.path)
    assert json.loads((adapter.home / "edits.request").read_text()) == {
        "schema_version": 1,
        "logic_ids": [1],
        "runtime_family": "Ascend910",
        "physical_only": True,
        "mount_profile": f"{adapter.home}/mounts.json",
        **({"device_node_ids": [2]} if later_revision else {}),
    }
    assert (list(bundle.nodes), bundle.mounts) == (["/dev/davinci2", "/dev/davinci_manager"], [LIB])
    assert bundle.env["LD_LIBRARY_PATH"] == f"{LIB}/driver:/app/lib::/opt/x"
    # A host's logic id would name nothing in the container.
    assert ("ASCEND_RT_VISIBLE_DEVICES" in bundle.env, bundle.env["ASCEND_DOCKER_RUNTIME"]) == (
        False,
        "True",
    )
    assert set(adapter.calls()) == {
        "version --output=json",
        "discover --output=json",
        "edits --input=- --output=json",
    }

    before = len(adapter.calls())
    assert "davinci1" not in kernel.start("gpu-job", devices="gpu0").opens(kernel.machine)
    assert len(adapter.calls()) == before
    with lock.hold(kernel.state):
        assert kernel.cgdev("health").stdout.count("npu") == 3


def change(*path, to):
    def apply(adapter):
        place = adapter.replies
        for key in path[:-1]:
            place = place[key]
        place[path[-1]] = to

    return apply


def device(**fields):
    return lambda adapter: adapter.replies["edits"]["devices"][0].update(fields)


def chip(**fields):
    return lambda adapter: adapter.replies["discover"]["devices"][1].update(fields)


def mount(path=LIB, **fields):
    return change("edits", "mounts", to=[{**mount_entry(path), **fields}])


def variable(name, value):
    return change("edits", "env", name, to=value)


def profile(**groups):
    return lambda adapter: adapter.profile.write_text(json.dumps(groups))


def shell(verb, text):
    return lambda adapter: (adapter.home / f"{verb}.sh").write_text(text)


def linked(path, target, also=None):
    def apply(adapter):
        link = adapter.kernel.machine.root / path[1:]
        if link.exists():
            link.rename(link.with_name(target))
        link.symlink_to(target)
        return also and also(adapter)

    return apply


OWN, FOREIGN = node_entry("davinci2", DAVINCI, 2), node_entry("davinci1", DAVINCI, 1)
REFUSED = {
    "the logic id's node": (
        change("edits", "devices", to=[FOREIGN]),
        "davinci1 is not one of the job's",
    ),
    "a further node": (
        change("edits", "devices", to=[OWN, FOREIGN]),
        "davinci1 is not one of the job's",
    ),
    "no node": (change("edits", "devices", to=None), "leaves out /dev/davinci2"),
    "a node twice": (change("edits", "devices", to=[OWN, OWN]), "lists /dev/davinci2 twice"),
    "a wrong major": (device(major=195), "is not the device 195:2"),
    "a wrong minor": (device(minor=1), "is not the device 121:1"),
    "a wildcard": (device(minor=-1), "its minor is -1"),
    "true for a number": (device(minor=True), "its minor is True"),
    "a block device": (device(type="b"), "does not have the type c"),
    "other permissions": (device(permissions="rw"), "the permissions rwm"),
    "a renamed node": (device(container_path="/dev/null"), "cannot be /dev/null"),
    "a linked node": (linked("/dev/davinci2", "chip"), "no device file of its own"),
    "a linked shared node": (linked("/dev/davinci_manager", "m"), "is a symbolic link"),
    "a chip as shared": (
        change("edits", "shared_devices", to=[FOREIGN]),
        "is not a shared device file",
    ),
    "a GPU as shared": (
        change("edits", "shared_devices", to=[node_entry("nvidia0", 195, 0)]),
        "/dev/nvidia0 is not a shared device file",
    ),
    "a writable mount": (mount(options=["bind"]), "is not read-only"),
    "ro beside rw": (mount(options=["ro", "rw"]), "is not read-only"),
    "a suid mount": (mount(options=["ro", "suid"]), "has the option 'suid'"),
    "a .. mount": (mount(f"{LIB}/../../../../../etc"), "not a plain absolute path"),
    "the root": (mount("/"), "not a plain absolute path"),
    "a relative mount": (mount("usr/lib64/libextra.so"), "not a plain absolute path"),
    "a mount of a UB group": (mount("/etc/shadow"), "/etc/shadow is not in the profile"),
    "a star over a slash": (mount("/usr/lib64/libextra/x"), "is not in the profile"),
    "an absent mount": (mount("/usr/lib64/libextra.so.9"), "does not exist"),
    "a moved mount": (mount(destination="/bin"), "not a bind to the same path"),
    "a tmpfs": (mount(type="tmpfs"), "not a bind to the same path"),
    "a linked mount": (
        linked("/usr/lib64/libextra.1", "../../etc/shadow", mount("/usr/lib64/libextra.1")),
        "symbolic link out of the profile",
    ),
    "LD_PRELOAD": (variable("LD_PRELOAD", "/x.so"), "may not set 'LD_PRELOAD'"),
    "a name of two lines": (variable("A\nB", ""), r"may not set 'A\nB'"),
    "a family with no mounts": (
        profile(Ascend910=[], default=[{"path": [LIB]}]),
        "is not in the profile",
    ),
    "a foreign library": (variable("LD_LIBRARY_PATH", f"{LIB}:/tmp"), "/tmp is not in the profile"),
    "a .. library": (variable("LD_LIBRARY_PATH", f"{LIB}/../../.."), "is not in the profile"),
    "a newline": (variable("ASCEND_ALLOW_LINK", "a\nb"), "is not a line of text"),
    "a list for env": (change("edits", "env", to=["A=1"]), "env is not an object"),
    "an object for a list": (change("edits", "mounts", to={}), "its mounts is not a list"),
    "a new version in edits": (
        change("edits", "provider_version", to="v2"),
        "changed from v1 to v2",
    ),
    "a new version": (change("discover", "provider_version", to="v2"), "changed from v1 to v2"),
    "no version": (change("version", "provider_version", to=""), "its provider_version is ''"),
    "schema 2": (change("version", "schema_version", to=2), "speaks schema 2"),
    "a repeated stable id": (chip(stable_id="DIE-0"), "the stable_id DIE-0 to 2 devices"),
    "one in another case": (chip(stable_id="die-0"), "the stable_id DIE-0 to 2 devices"),
    "a repeated logic id": (chip(logic_id=0), "the logic_id 0 to 2 devices"),
    "a repeated scheduler id": (chip(scheduler_id=2), "the scheduler_id 2 to 2 devices"),
    "a repeated physical id": (chip(physical_id=1), "the physical_id 1 to 2 devices"),
    "another chip's node id": (chip(device_node_id=3), "no device file of its own"),
    "an id that names a GPU": (chip(stable_id="gpu0"), "is no plain id"),
    "a changed identity": (chip(stable_id="DIE-9"), "npu1 of job 7 is missing"),
    "a moved identity": (chip(physical_id=0), "has other device files than job 7 was given"),
    "an unhealthy chip": (chip(healthy=False), "says that it is unhealthy"),
    "a null device": (change("discover", "devices", to=[None]), "its scheduler_id is None"),
    "null devices": (change("discover", "devices", to=None), "npu1 of job 7 is missing"),
    "no JSON": (shell("edits", "echo usage; exit"), "is not JSON"),
    "a failure": (shell("edits", "echo no driver >&2; exit 3"), "status 3: no driver"),
    "a crash": (shell("discover", "kill -SEGV $$"), "killed by signal 11"),
    "too much output": (shell("edits", "exec yes"), "wrote more than 4 MiB"),
    "no answer": (shell("discover", "sleep 600"), "did not finish in 1 s"),
    "endless errors": (shell("edits", "exec yes >&2"), "did not finish in 1 s"),
}
ACCEPTED = {
    "null lists": lambda a: a.replies["edits"].update(shared_devices=None, mounts=None, env=None),
    # The public adapter repeats the profile's own spelling, once for each pattern that matches.
    "a mount twice": change("edits", "mounts", to=[mount_entry(LIB)] * 2),
    "a slash at the end": mount(f"{LIB}/"),
    "the public adapter's options": mount(options=["rbind", "rprivate", "ro"]),
    "an empty group in the profile": profile(default=[{"path": None}, {"path": [LIB]}]),
    "unknown fields": device(later="addition"),
    "empty library entries": variable("LD_LIBRARY_PATH", f":{LIB}::"),
    "a link within the profile": linked(
        "/usr/lib64/libextra.1", "libextra.so", mount("/usr/lib64/libextra.1")
    ),
    "much on standard error": shell("edits", "head -c 9000000 /dev/zero >&2"),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the adapter vendor is disabled")
@pytest.mark.parametrize("name", [*REFUSED, *ACCEPTED])
def test_each_wrong_reply(kernel, monkeypatch, name):
    adapter, bundle = Adapter(kernel), Bundle(kernel.directory)
    job = kernel.node.grant("7", devices="DIE-1")
    ledger, spec = (kernel.state / "leases.json").read_bytes(), bundle.file.read_bytes()
    plant, said = REFUSED.get(name) or (ACCEPTED[name], None)
    if "finish" in (said or ""):
        monkeypatch.setattr(protocol, "SECONDS", 1)
    plant(adapter)
    adapter.save()
    if said is None:
        job.oci(bundle.path)
        assert "/dev/davinci2" in bundle.nodes
    else:
        with pytest.raises(cgdev.NodeFaultError) as refusal:
            job.oci(bundle.path)
        assert (said in str(refusal.value), bundle.file.read_bytes()) == (True, spec), refusal.value
    assert (kernel.state / "leases.json").read_bytes() == ledger


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda path: path.chmod(0o775), "others can write to it"),
        (lambda path: shutil.chown(path, 4242), "it belongs to uid 4242"),
        (lambda path: path.chmod(0o644), "it is not an executable file"),
        (lambda path: path.unlink(), "No such file"),
    ],
)
def test_an_adapter_that_cannot_be_trusted_disables_only_its_own_devices(kernel, spoil, said):
    adapter = Adapter(kernel)
    kernel.node.devices()
    spoil(adapter.path)
    before = adapter.calls()
    assert said in kernel.cgdev("grant", "7", "--npus=1", status=69).stderr
    assert [d["state"] for d in kernel.json("list")["devices"]] == ["free"] * 4 + ["unusable"] * 3
    assert kernel.start("8", gpus=1).opens(kernel.machine) == {"nvidia2", "nvidiactl", "nvidia-uvm"}
    assert adapter.calls() == before


def test_a_chip_whose_identity_changed_under_a_lease_is_not_handed_on(kernel):
    adapter = Adapter(kernel)
    kernel.start("7", devices="DIE-1")
    chip(stable_id="DIE-9")(adapter)
    adapter.save()
    states = {device.uuid: device.state for device in kernel.node.devices()}
    assert (states["DIE-1"], states["DIE-9"]) == ("missing", "busy")
    quick = kernel.node._context.scan().devices
    assert {d.uuid: d.working for d in quick if d.name in ("npu1", "npu3")} == {
        "DIE-1": False,
        "DIE-9": True,
    }
    assert (
        "job 7 was given /dev/davinci2"
        in kernel.cgdev("grant", "8", "--device=DIE-9", status=75).stderr
    )


def test_a_user_or_a_confined_caller_goes_by_the_record(kernel):
    """The public adapter cannot open its log without root, and sees only its cgroup's chips."""
    adapter = Adapter(kernel)
    kernel.node.devices()
    del adapter.replies["discover"]["devices"][1:]
    adapter.save()
    with scratch.as_user(4242):
        assert [d.state for d in kernel.node.devices()] == ["free"] * 7
    inside = kernel.cgdev("run", "--device=DIE-0", "--", *kernel.command("list", "--json"))
    states = [device["state"] for device in json.loads(inside.stdout)["devices"]]
    assert states[4:] == ["leased", "free", "free"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("{", "is not JSON: Expecting"),
        ('{"default": [{"path": "/usr"}]}', "is not of the form"),
        ('{"default": [{"paths": ["/usr"]}]}', "is not of the form"),
        ('{"default": [{"path": ["usr/lib"]}]}', "'usr/lib' is not a plain absolute path"),
        ('{"Ascend310P": []}', 'has neither "Ascend910" nor "default"'),
    ],
)
def test_a_bad_profile_is_the_sites_fault(kernel, text, said):
    adapter, bundle = Adapter(kernel), Bundle(kernel.directory)
    adapter.profile.write_text(text)
    with pytest.raises(cgdev.ConfigError, match=said):
        kernel.node.grant("7", devices="DIE-1").oci(bundle.path)


def test_another_vendors_adapter_and_its_snapshot(kernel):
    for number in range(1, 4):
        kernel.machine.node(f"xpu{number}", 63, number)
    kernel.machine.node("xpuctl", 63, 255)
    adapter = Adapter(kernel, 'kind = "gpu"\nnode = "/dev/xpu{id}"\nshared = ["/dev/xpu*"]')
    assert kernel.start("7", devices="DIE-0").opens(kernel.machine) == {"xpu1", "xpuctl"}
    names = [device.name for device in kernel.node.devices()]
    assert len(names) == 11
    kernel.node.snapshot(adapter.home / "node.tar.gz")
    chip(device_node_id=1)(adapter)
    adapter.save()
    with pytest.warns(match="gives the node 63:1 to 2 devices"):
        kernel.node.devices()
    adapter.path.unlink()
    assert [d.name for d in cgdev.Node(sysroot=adapter.home / "node.tar.gz").devices()] == names


def test_an_adapter_neither_joins_nor_delays_the_grant_of_another_familys_device(kernel):
    for number in range(1, 4):
        kernel.machine.node(f"xpu{number}", 63, number)
    adapter = Adapter(kernel, 'kind = "gpu"\nnode = "/dev/xpu{id}"')
    chip(stable_id="0000:18:00.0")(adapter)
    adapter.save()
    kernel.node.devices()
    before = adapter.calls()
    assert [d.vendor for d in kernel.node.grant("7", devices="0000:18:00.0").devices] == ["nvidia"]
    assert adapter.calls() == before


def test_a_caller_that_ignores_sigchld(kernel):
    Adapter(kernel)
    bundle, ignoring = Bundle(kernel.directory), ["env", "--ignore-signal=CHLD"]
    run([*ignoring, *kernel.command("grant", "7", "--device=DIE-1")])
    run([*ignoring, *kernel.command("oci", "7", "--bundle", bundle.path)])
    assert "/dev/davinci2" in bundle.nodes
