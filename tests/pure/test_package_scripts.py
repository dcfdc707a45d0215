"""The Debian package's scripts, with stand-ins for the programs that it calls."""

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


@pytest.mark.parametrize("is_active", [True, False])
def test_an_upgrade_restarts_the_join_service_if_it_is_running(tmp_path, is_active):
    (script,) = re.findall(r"(?s)DEBIAN/postinst\" <<'END'\n(.*?)\nEND\n", BUILDER.read_text())
    stand_ins = f'systemctl() {{ echo "$*"; return {+(not is_active)}; }}; py3compile() {{ :; }}\n'
    command = ["/bin/sh", "-c", stand_ins + script, "postinst", "configure", "0.1.0"]
    calls = run(command, env={"PATH": tmp_path})
    assert ("try-restart cgdev-torque.service" in calls.stdout) == is_active
