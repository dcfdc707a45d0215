"""Reads the calls of the scripts, of the join service's unit and of the job starter."""

import warnings

from cgdev.context import Context
from cgdev.errors import BadInputError
from cgdev.schedulers.torque import MOM_PRIV, scripts, tasks
from cgdev.system.syslog import LoggedWarning


def run(context: Context, words: list[str]) -> int:
    # A prologue's standard error is the job's, and not a log.
    warnings.simplefilter("ignore", LoggedWarning)
    if words[:1] == ["script"] and len(words) > 2 and words[2].isdecimal():
        scripts.run(context, words[1], int(words[2]), words[3:])
        return 0
    if words[:1] == ["serve"] and len(words) <= 2:
        from cgdev.schedulers.torque import service

        return service.serve(context, words[1] if words[1:] else MOM_PRIV)
    if words == ["exempt"]:
        return 0 if tasks.is_exempt(context) else 1
    raise BadInputError(
        "hook torque takes `serve [MOM_PRIV]`; its other words come from the scripts that "
        "`cgdev setup torque` installs"
    )
