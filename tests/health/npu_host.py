"""An Ascend host whose DCMI is the tests' own library, with scripted faults and a moved clock."""

import json

from cgdev.health import decision, reset
from cgdev.state import clock
from support.families import build_dcmi

RESTART = "2 0x8C03A000"
TABLE = {"RestartNPUCodes": ["8C03A000"], "SeparateNPUCodes": ["80E3A201"]}
TABLE["PreSeparateNPUCodes"] = ["80818C00"]


def said(findings):
    return "\n".join(map(str, findings))


class NpuHost:
    def __init__(self, bench, monkeypatch):
        self.bench, self._monkeypatch = bench, monkeypatch
        self.scripts = bench.directory / "dcmi"
        self.scripts.mkdir()
        self.table = bench.directory / "faultCode.json"
        self.table.write_text(json.dumps(TABLE))
        monkeypatch.setenv("STAND_IN_SCRIPT", str(self.scripts))
        monkeypatch.setattr(reset, "POLL_SECONDS", 0)
        self.ahead, real = 0, clock.since_boot
        monkeypatch.setattr(clock, "since_boot", lambda: real() + self.ahead)

    def build(self, device="d801", cards=range(8), flags=(), buses=None, **settings):
        """`cards` holds the card id of each chip. By default it is a 910A host of two rings."""
        buses = buses or [0x10 + chip for chip in range(len(cards))]
        addresses = [f"0000:{bus:02x}:00.0" for bus in buses]
        self.bench.empty_machine().ascend_npus(addresses, device, **settings)
        listed = (f"{card}:{chip}:{bus:x}" for chip, (card, bus) in enumerate(zip(cards, buses)))
        self._monkeypatch.setenv("STAND_IN_CHIPS", " ".join(listed))
        self.library = build_dcmi(self.bench.directory, *flags)
        self.configure()
        self.script("cures", "")
        return self

    def configure(self, lines="", auto="true"):
        ascend = f'[ascend]\ndcmi_library = "{self.library}"\nfault_table = "{self.table}"\n'
        self.bench.configure(f"{ascend}[reset]\nauto = {auto}\n{lines}")

    def hook(self, name, text):
        path = self.bench.directory / name
        path.write_text(f"#!/bin/sh\ncd {self.scripts}\n{text}\n")
        path.chmod(0o755)
        return f'"{path}"'

    def script(self, name, text):
        (self.scripts / name).write_text(text)

    def tend(self, after=0, **options):
        self.ahead += after
        return self.bench.node.tend(**options)

    def tend_until_due(self):
        self.tend()
        return self.tend(after=decision.IDLE_SECONDS)

    def events(self, kind):
        """Each one's physical id, card, device and time."""
        log = self.scripts / "log"
        rows = map(str.split, log.read_text().splitlines() if log.exists() else [])
        return [(*map(int, row[1:4]), float(row[4])) for row in rows if row[0] == kind]

    def resets(self):
        return [event[0] for event in self.events("reset")]

    def states(self):
        """A letter for each device: free, leased, offline, resetting and so on."""
        return "".join(device.state[0] for device in self.bench.node.devices())
