"""The settings of an OpenPBS host that defeat confinement."""

import json
from pathlib import Path

import psutil

from cgdev.context import Context
from cgdev.errors import ConfigError
from cgdev.schedulers.checks import check_unit, installed, is_ours, setting
from cgdev.schedulers.interface import Report
from cgdev.schedulers.openpbs.setup import EVENTS


def inspect(context: Context, pid: int) -> Report:
    # The server copies each hook here: its script, its attributes and its configuration.
    hooks = Path(psutil.Process(pid).cwd(), "hooks")
    if not hooks.is_dir():
        return  # Torque's daemon has the same name.
    script = next((path for path in sorted(hooks.glob("*.PY")) if installed(str(path))), None)
    if not is_ours(context, installed(str(script)) if script else None):
        return
    if script is None:
        yield setting(
            "OpenPBS has no hook of cgdev's, so no job is confined", "see cgdev setup openpbs"
        )
        return
    yield from check_unit(pid)
    name, attributes = script.stem, _attributes(script.with_suffix(".HK"))
    absent = [e for e in EVENTS.split(",") if e not in attributes.get("event", "").split(",")]
    if not _is_enabled(attributes):
        remedy = f"run qmgr -c 'set hook {name} enabled = true'"
        yield setting(f"the OpenPBS hook {name} is disabled, so no job is confined", remedy)
    elif absent:
        message = f"the OpenPBS hook {name} lacks the events {', '.join(absent)}"
        yield setting(message, "set them as cgdev setup openpbs shows")

    rival = hooks / "pbs_cgroups.CF"
    is_on = rival.exists() and _is_enabled(_attributes(rival.with_suffix(".HK")))
    if is_on and _manages_devices(rival):
        message = "the pbs_cgroups hook manages devices too, and takes jobs from cgdev's cgroups"
        yield setting(message, 'disable its "devices" section')


def _manages_devices(path: Path) -> bool:
    try:
        return bool(json.loads(path.read_bytes())["cgroup"]["devices"]["enabled"])
    except KeyError:
        return False
    except (TypeError, ValueError):
        raise ConfigError(f"{path} is not of the form that pbs_cgroups reads") from None


def _attributes(path: Path) -> dict[str, str]:
    pairs = (line.partition("=") for line in path.read_text(errors="replace").splitlines())
    return {key: value.strip('" ') for key, _, value in pairs}


def _is_enabled(attributes: dict[str, str]) -> bool:
    return attributes.get("enabled", "true").lower() == "true"
