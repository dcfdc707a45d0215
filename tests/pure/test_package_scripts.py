"""The Debian package's prerm, with stand-ins for the programs that it calls."""

import re
from pathlib import Path

import pytest

from support.bench import run

BUILDER = Path(__file__).parents[2] / "scripts/deb"


@pytest.mark.parametrize("action", ["upgrade", "remove"])
def test_only_a_removal_stops_the_health_timer(tmp_path, action):
    (script,) = re.findall(r"(?s)DEBIAN/prerm\" <<'END'\n(.*?)\nEND\n", BUILDER.read_text())
    stand_ins = 'systemctl() { echo "$*"; }; cgdev() { :; }; py3clean() { :; }\n'
    calls = run(["/bin/sh", "-c", stand_ins + script, "prerm", action], env={"PATH": tmp_path})
    assert ("stop cgdev-health.timer" in calls.stdout) == (action == "remove")
