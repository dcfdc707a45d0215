"""A bundle as `runc spec` makes one, cut down to what matters, with an application's own bits."""

import copy
import json

SPEC = {
    "ociVersion": "1.0.2-dev",
    "process": {
        "args": ["träin", "\ud83d"],
        "env": ["PATH=/bin", "LD_LIBRARY_PATH=/app/lib::/opt/x", "NVIDIA_VISIBLE_DEVICES=all"],
        "rlimits": [{"type": "RLIMIT_MEMLOCK", "hard": 2**64 - 1, "soft": 1024}],
    },
    "root": {"path": "rootfs"},
    "mounts": [{"destination": "/dev", "type": "tmpfs", "source": "tmpfs"}],
    "x-unknown": {"kept": [1.5, None]},
    "linux": {"resources": {"devices": [{"allow": False, "access": "rwm"}]}},
}


class Bundle:
    def __init__(self, directory, change=None):
        self.path = directory / "bundle"
        self.path.mkdir()
        self.file = self.path / "config.json"
        spec = copy.deepcopy(SPEC)
        if change:
            change(spec)
        self.file.write_text(json.dumps(spec, indent="\t"))

    @property
    def spec(self):
        return json.loads(self.file.read_bytes())

    @property
    def env(self):
        return dict(entry.split("=", 1) for entry in self.spec["process"]["env"])

    @property
    def nodes(self):
        return {d["path"]: (d["major"], d["minor"]) for d in self.spec["linux"]["devices"]}

    @property
    def mounts(self):
        return [mount["destination"] for mount in self.spec["mounts"][1:]]
