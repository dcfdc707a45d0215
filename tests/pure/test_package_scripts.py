"""What the packages do to the services, with stand-ins for the programs that they call."""

from pathlib import Path

import pytest

from support.bench import run

SCRIPT = Path(__file__).parents[2] / "scripts/package-event"


@pytest.mark.parametrize(
    ("event", "is_active", "expected"),
    [
        ("install", False, ["enable cgdev-prepare.service"]),
        ("upgrade", False, []),
        ("upgrade", True, ["try-restart cgdev-torque.service"]),
        ("remove", False, ["disable cgdev-prepare.service cgdev-health.timer"]),
        (
            "remove",
            True,
            ["disable cgdev-prepare.service cgdev-health.timer", "stop cgdev-health.timer"],
        ),
    ],
)
def test_each_event_changes_only_its_own_services(tmp_path, event, is_active, expected):
    systemctl = f'[ $1 = --quiet ] && return {+(not is_active)}; echo "$*"'
    program = f"systemctl() {{ {systemctl}; }}; cgdev() {{ :; }}\n{SCRIPT.read_text()}"
    calls = run(["/bin/sh", "-c", program, "sh", event], env={"PATH": tmp_path})
    assert calls.stdout.splitlines() == expected
