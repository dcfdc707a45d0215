"""Torque: a prologue that grants, an epilogue that releases, and a service that places tasks.

The words of `cgdev hook torque`, each passed by one of the files in torque_hooks/:

    script MOM_PRIV PARENT ARGUMENT...    any prologue or epilogue, with Torque's own arguments
    serve [MOM_PRIV]                      the join service
    exempt                                status 0 if a job may run here with no lease
"""

from __future__ import annotations

from cgdev.context import Context
from cgdev.errors import BadInputError

MOM_PRIV = "/var/spool/torque/mom_priv"
SOCKET = "torque.sock"
STARTER = "cgdev-starter"


def hook(context: Context, words: list[str]) -> int:
    if words[:1] == ["script"] and len(words) > 2 and words[2].isdecimal():
        from cgdev.schedulers.torque import scripts

        return scripts.run(context, words[1], int(words[2]), words[3:])
    if words[:1] == ["serve"] and len(words) <= 2:
        from cgdev.schedulers.torque import service

        return service.serve(context, words[1] if words[1:] else MOM_PRIV)
    if words == ["exempt"]:
        exempt = context.config.audit or context.scan(remember=False).is_bare()
        return 0 if exempt else 1
    raise BadInputError(
        "hook torque takes `serve [MOM_PRIV]`; its other words come from the scripts that "
        "`cgdev setup torque` installs"
    )
