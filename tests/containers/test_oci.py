"""The edits to a bundle, and the CDI specs. Real runtimes meet them in the guest."""

import json
import os

import pytest
from bundles import SPEC, Bundle

import cgdev
from support import families, scratch
from support.marks import only_v2

pytestmark = only_v2
DRIVER = "/usr/local/Ascend/driver"


def rules(spec):
    return spec["linux"]["resources"]["devices"]


def with_drivers(machine):
    for path in (
        "usr/bin/nvidia-smi",
        "usr/lib/x86_64-linux-gnu/libcuda.so.1",
        "usr/lib/x86_64-linux-gnu/libc.so.6",
        "usr/lib/i386-linux-gnu/libnvidia-ml.so.1",
        f"{DRIVER[1:]}/lib64/driver/libascend_hal.so",
    ):
        machine.write(path, "")


def test_a_bundle_gets_the_lease_and_keeps_all_else(kernel):
    with_drivers(kernel.machine)
    kernel.node.grant("7", devices="gpu1,gpu2,npu3", user="alice")
    bundle = Bundle(kernel.directory)
    os.chown(bundle.file, 4242, 4243)
    bundle.file.chmod(0o640)
    kernel.cgdev("oci", "7", "--bundle", bundle.path)

    assert set(bundle.nodes) == {
        f"/dev/{name}"
        for name in [
            "nvidia0",
            "nvidia3",
            "nvidiactl",
            "nvidia-uvm",
            "davinci3",
            "davinci_manager",
            "devmm_svm",
            "hisi_hdc",
        ]
    }
    exact = [
        {"allow": True, "type": "c", "major": a, "minor": b, "access": "rwm"}
        for a, b in bundle.nodes.values()
    ]
    assert rules(bundle.spec) == [*rules(SPEC), *exact]
    assert bundle.mounts == [
        "/usr/bin/nvidia-smi",
        "/usr/local/nvidia/lib64/libcuda.so.1",
        f"{DRIVER}/lib64",
    ]
    assert {tuple(mount["options"]) for mount in bundle.spec["mounts"][1:]} == {
        ("ro", "bind", "nosuid", "nodev")
    }
    assert bundle.env == {
        "PATH": "/bin",
        "LD_LIBRARY_PATH": f"/usr/local/nvidia/lib64:{DRIVER}/lib64/driver:/app/lib::/opt/x",
        "CUDA_VISIBLE_DEVICES": "0,1",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }
    lease = json.loads(bundle.spec["annotations"]["cgdev.lease"])
    assert (lease["job"], lease["user"], lease["devices"][2]["name"]) == ("7", "alice", "npu3")

    rest = bundle.spec
    rest["process"]["env"], rest["mounts"], rest["linux"] = (
        SPEC["process"]["env"],
        rest["mounts"][:1],
        SPEC["linux"],
    )
    assert list(rest.items())[:-1] == list(SPEC.items())
    status, before = bundle.file.stat(), bundle.file.read_bytes()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (4242, 4243, 0o640)
    assert (before.startswith(b'{\n\t"oci'), os.listdir(bundle.path)) == (True, ["config.json"])
    kernel.node.job("7").oci(bundle.path, runtime="crun")
    assert (bundle.file.read_bytes(), bundle.file.stat().st_ino) == (before, status.st_ino)


def test_a_bundle_gets_the_settings_that_its_job_began_with(kernel):
    bundle = Bundle(kernel.directory)
    kernel.node.grant("7", gpus=1)
    kernel.configure('nvidia.visible_devices = "uuid"')
    kernel.cgdev("oci", "7", "--bundle", bundle.path)
    assert bundle.env["CUDA_VISIBLE_DEVICES"] == "0"


def test_a_familys_mounts_come_from_the_last_valid_config_and_are_never_left_out(kernel):
    kernel.machine.node("card0", 60, 0)
    kernel.machine.write("opt/card/tool", "")
    kernel.configure('[family.card]\nnodes = ["/dev/card*"]\nmounts = ["/opt/card"]')
    kernel.node.grant("7", devices="card0")
    bundle = Bundle(kernel.directory)
    kernel.configure("polcy = 1")
    kernel.cgdev("oci", "7", "--bundle", bundle.path)
    assert bundle.mounts == ["/opt/card"]
    next(kernel.state.glob("last-config*")).unlink()
    assert "polcy" in kernel.cgdev("oci", "7", "--bundle", bundle.path, status=78).stderr
    kernel.configure("")
    assert "[family.card]" in kernel.cgdev("oci", "7", "--bundle", bundle.path, status=78).stderr


def test_a_bundle_serves_the_next_job_and_its_own_user_can_edit_it(kernel):
    with_drivers(kernel.machine)
    fuse = {"allow": True, "type": "c", "major": 10, "minor": 229, "access": "rw"}
    harmless = [fuse, {"allow": True, "type": "c", "access": "m"}]
    bundle = Bundle(kernel.directory, lambda spec: rules(spec).extend(harmless))
    with kernel.node.grant("7", npus=1) as job:
        job.oci(bundle.path)
    job = kernel.node.grant("8", devices="gpu0")
    for path in (bundle.path, bundle.file):
        os.chown(path, 4242, 4242)
    with scratch.as_user(4242):
        job.oci(bundle.path, runtime="runsc")
    assert list(bundle.nodes) == ["/dev/nvidia2", "/dev/nvidiactl", "/dev/nvidia-uvm"]
    assert (rules(bundle.spec)[1:3], len(rules(bundle.spec)), len(bundle.mounts)) == (
        harmless,
        6,
        2,
    )


def test_the_next_job_gets_what_a_fresh_bundle_would(kernel):
    with_drivers(kernel.machine)
    kernel.configure('[rdma.env]\nPATH = "/site"')
    families.adapter(kernel.machine, "0000:60:00.0", "mlx5_0", 0)
    bundle = Bundle(kernel.directory)
    fresh = bundle.file.read_bytes()
    with kernel.node.grant("7", npus=1, rdma=True) as job:
        job.oci(bundle.path)
    job = kernel.node.grant("8", devices="gpu0")
    job.oci(bundle.path)
    reused = bundle.spec
    bundle.file.write_bytes(fresh)
    job.oci(bundle.path)
    assert reused == bundle.spec


def test_what_the_owner_changed_after_an_edit_stays(kernel):
    with_drivers(kernel.machine)
    bundle = Bundle(kernel.directory)
    with kernel.node.grant("7", devices="gpu0") as job:
        job.oci(bundle.path)
    spec = bundle.spec
    disk = {"allow": True, "type": "b", "major": 195, "minor": 2, "access": "r"}
    rules(spec).append(disk)
    spec["mounts"][1]["source"] = "/opt/my-smi"
    spec["process"]["env"][1] += ":/later"
    bundle.file.write_text(json.dumps(spec))
    kernel.node.grant("8").oci(bundle.path)
    assert (rules(bundle.spec)[1:], bundle.mounts) == ([disk], ["/usr/bin/nvidia-smi"])
    assert bundle.env["LD_LIBRARY_PATH"].endswith("/app/lib::/opt/x:/later")


def test_a_rule_that_a_later_one_cancels_is_given_again(kernel):
    own = {"allow": True, "type": "c", "major": 195, "minor": 2, "access": "rwm"}
    bundle = Bundle(kernel.directory, lambda s: rules(s).extend([own, {**own, "allow": False}]))
    kernel.node.grant("7", devices="gpu0").oci(bundle.path)
    assert rules(bundle.spec)[3] == own


def test_a_user_who_edits_keeps_the_files_group_and_attributes(kernel):
    job, bundle = kernel.node.grant("7"), Bundle(kernel.directory)
    for path in (bundle.path, bundle.file):
        os.chown(path, 4242, 4243)
    try:
        os.setxattr(bundle.file, "user.origin", b"image")
    except OSError:
        pytest.skip("needs extended attributes")
    groups = os.getgroups()
    os.setgroups([4243])
    try:
        with scratch.as_user(4242):
            job.oci(bundle.path)
    finally:
        os.setgroups(groups)
    assert (bundle.file.stat().st_gid, os.listxattr(bundle.file)) == (4243, ["user.origin"])


def test_a_spec_with_no_rules_denies_first_and_audit_mode_still_numbers_from_zero(kernel):
    kernel.configure('mode = "audit"')
    families.adapter(kernel.machine, "0000:60:00.0", "mlx5_0", 0)
    bundle = Bundle(kernel.directory, lambda spec: spec.update(linux=None, mounts=None))
    kernel.node.grant("7", devices="gpu3", rdma=True).oci(bundle.path)
    assert rules(bundle.spec)[0] == {"allow": False, "access": "rwm"}
    assert {"/dev/infiniband/uverbs0", "/dev/infiniband/rdma_cm"} < set(bundle.nodes)
    assert (bundle.env["CUDA_VISIBLE_DEVICES"], bundle.env["UCX_NET_DEVICES"]) == ("0", "mlx5_0:1")
    assert bundle.env["LD_LIBRARY_PATH"] == "/app/lib::/opt/x"


def allowing(**rule):
    return lambda spec, root: rules(spec).append({"allow": True, "access": "rwm", **rule})


def then_denying(change, **rule):
    def apply(spec, root):
        change(spec, root)
        rules(spec).append({"allow": False, "access": "rwm", **rule})

    return apply


def with_device(path, major, minor):
    device = {"path": path, "type": "c", "major": major, "minor": minor}
    return lambda spec, root: spec["linux"].update(devices=[device])


def mounting(source, destination, *options):
    mount = {"destination": destination, "type": "bind", "options": options}
    return lambda spec, root: spec["mounts"].append({**mount, "source": f"{root}{source}"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "said"),
    [
        (allowing(), "allows all devices"),
        (allowing(type="a", major=1, minor=3, access="m"), "allows all devices"),
        (allowing(type="c", major=-1, minor=-1), "allows all devices"),
        (allowing(type="c", major=195), "grants the devices 195:*, which job 7 does not have"),
        (allowing(type="c", minor=1), "already grants npu1"),
        (allowing(type="c", major=195, minor=0, access="w"), "already grants gpu1"),
        (allowing(type="c", major=195, minor=77), "already grants the devices 195:77"),
        (allowing(type="c", major="195"), "is '195', which is not a number"),
        # To runc and crun a negative number is a wildcard, and crun keeps 32 bits of a long one.
        (allowing(type="c", major=-2, minor=-2), "major is -2"),
        (allowing(type="c", major=2**32 + 195, minor=0), "major is 4294967491"),
        (allowing(type="all", major=1, minor=3), "has the type 'all'"),
        # crun on v2 denies only that minor.
        (then_denying(allowing(), minor=5), "allows all devices"),
        # runc reads keys in any case.
        (lambda spec, root: rules(spec).append({"Allow": True, "access": "rwm"}), "write 'allow'"),
        (allowing(type="c", major=1, minor=0, MAJOR=195), "write 'major'"),
        (lambda spec, root: spec["linux"].update({"Re\u017fources": {}}), "write 'resources'"),
        (with_device("/dev/mine", 121, 0), "already grants npu0"),
        (with_device("/dev//nvidia2", 1, 3), "another device at /dev/nvidia2"),
        (mounting("/dev/nvidia3", "/dev/x"), "already grants gpu2"),
        (lambda spec, root: spec["mounts"][0].update(source="../sysroot/dev/nvidia3"), "gpu2"),
        (
            lambda spec, root: spec["mounts"][0].update(
                destination="/usr/bin/nvidia-smi", options=5
            ),
            "not the driver's",
        ),
        (mounting("/etc", "usr/bin/nvidia-smi", "ro"), "not the driver's"),
        (mounting("/usr/bin/nvidia-smi", "/usr/bin/nvidia-smi", "ro", "rw"), "not the driver's"),
        (lambda spec, root: spec.update(linux=[]), "its linux is not an object"),
        (lambda spec, root: spec.update(mounts=["x"]), "its mounts are not all objects"),
        (lambda spec, root: spec["process"].update(env=[1]), "process.env is not all text"),
        (lambda spec, root: spec.update(annotations={"cgdev.lease": "x"}), "not one that cgdev"),
        (lambda spec, root: spec.pop("ociVersion"), "no OCI runtime spec"),
    ],
)
def test_a_spec_that_is_refused_is_left_as_it_was(kernel, change, said):
    with_drivers(kernel.machine)
    bundle = Bundle(kernel.directory, lambda spec: change(spec, kernel.machine.root))
    before = bundle.file.read_bytes()
    with pytest.raises(cgdev.BadInputError) as refusal:
        kernel.node.grant("7", devices="gpu0").oci(bundle.path)
    assert (said in str(refusal.value), bundle.file.read_bytes()) == (True, before), refusal.value


def test_bad_files_runtimes_and_nodes_are_named(kernel):
    kernel.node.grant("7", devices="gpu0,npu0")
    bundle = Bundle(kernel.directory)

    def refusal(*words, status=65):
        return kernel.cgdev("oci", "7", "--bundle", bundle.path, *words, status=status).stderr

    assert (
        "runsc cannot run npu0 (Ascend 910B): the ascend devices work with runc and crun"
        in refusal("--runtime=runsc")
    )
    for text, said in (
        ("", "it is not JSON: Expecting"),
        ('{"a": NaN}', "it is not JSON: it has NaN"),
        ('{"ociVersion": 1, "a": 1, "a": 2}', "a key twice"),
    ):
        bundle.file.write_text(text)
        assert said in refusal()
    bundle.file.unlink()
    assert "No such file" in refusal()
    bundle.file.symlink_to(kernel.config)
    assert "symbolic link" in refusal()
    (kernel.machine.root / "dev/nvidia-uvm").unlink()
    assert "/dev/nvidia-uvm is absent or stale; run cgdev prepare" in refusal(status=69)


def test_a_card_that_was_swapped_under_a_lease_is_taken_out_of_use(kernel):
    old = kernel.node.grant("7", devices="gpu0").devices[0].uuid
    families.edit_information(kernel.machine, "0000:18:00.0", old, "GPU-new")
    gpu = kernel.devices()["gpu0"]
    assert (gpu.state, gpu.reason) == ("unusable", f"it was {old} when job 7 was given it")
    bundle = Bundle(kernel.directory)
    assert old in kernel.cgdev("oci", "7", "--bundle", bundle.path, status=69).stderr
    kernel.node.release("7")
    assert kernel.devices()["gpu0"].state == "free"


def test_cdi_has_a_spec_for_each_family_and_removes_only_its_own_stale_ones(kernel):
    with_drivers(kernel.machine)
    families.mig(kernel.machine, 2, [(1, 0)])
    families.amd_gpus(kernel.machine, ["d1"])
    output, root = kernel.directory / "etc/cdi", kernel.machine.root
    kernel.cgdev("export", "cdi", "--output", output)
    specs = {path.name: json.loads(path.read_text()) for path in output.iterdir()}
    assert {
        name: (spec["kind"], [d["name"] for d in spec["devices"]][:2])
        for name, spec in specs.items()
    } == {
        "cgdev-nvidia.json": ("cgdev.local/gpu", ["gpu0.1", "gpu1"]),
        "cgdev-amd.json": ("cgdev.local/gpu", ["gpu4"]),
        "cgdev-ascend.json": ("cgdev.local/npu", ["npu0", "npu1"]),
    }
    amd = specs["cgdev-amd.json"]
    kfd = {"path": "/dev/kfd", "hostPath": f"{root}/dev/kfd"}
    assert (amd["cdiVersion"], amd["containerEdits"]) == ("0.5.0", {"deviceNodes": [kfd]})
    assert len(specs["cgdev-nvidia.json"]["devices"][0]["containerEdits"]["deviceNodes"]) == 3
    assert specs["cgdev-ascend.json"]["containerEdits"]["mounts"] == [
        {
            "hostPath": f"{root}{DRIVER}/lib64",
            "containerPath": f"{DRIVER}/lib64",
            "options": ["ro", "bind", "nosuid", "nodev"],
        }
    ]
    assert kernel.cgdev("export", "cdi").stdout.count('"cdiVersion"') == 3

    (output / "cgdev-theirs.json").write_text("{}")
    families.unplug(kernel.machine, "0000:d1:00.0")
    (root / "dev/davinci_manager").unlink()
    assert "no spec for the ascend" in kernel.cgdev("export", "cdi", "--output", output).stderr
    assert sorted(os.listdir(output)) == ["cgdev-nvidia.json", "cgdev-theirs.json"]
    (root / "dev/nvidia0").unlink()
    assert "leaving out gpu1" in kernel.cgdev("export", "cdi", "--output", output).stderr
    names = [d["name"] for d in json.loads((output / "cgdev-nvidia.json").read_text())["devices"]]
    assert names == ["gpu0.1", "gpu2", "gpu3"]
    (output / "cgdev-theirs.json").rename(output / "cgdev-nvidia.json")
    assert (
        "not a spec of cgdev's"
        in kernel.cgdev("export", "cdi", "--output", output, status=65).stderr
    )
    assert "--output is for cdi" in kernel.cgdev("export", "gres", "--output=x", status=65).stderr
