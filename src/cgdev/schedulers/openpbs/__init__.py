"""OpenPBS. The hook, torque_hooks/openpbs_hook.py, runs `cgdev hook openpbs EVENT`.

It writes the facts of the event to standard input as one JSON object, and reads JSON objects
back, one to a line. Their keys:

    audit      the job goes on whatever happens; sent early, so that it holds after a crash too
    refusal    why the event must be rejected
    done       it may be accepted
    forced, defaults    the job's variables (launch)
    counts     the node's resources (startup, periodic)

The server keeps the hook and each node its own cgdev, so an old hook must go on working.
"""

from __future__ import annotations

import sys

from cgdev.context import Context
from cgdev.errors import BadInputError, CgdevError, cause_with_path, printable
from cgdev.jobs import events
from cgdev.schedulers.openpbs import host, jobs, protocol
from cgdev.system import syslog

EVENTS = {
    "begin": (jobs.begin, "job user node chunks"),
    "launch": (jobs.launch, "job user node chunks pid"),
    "attach": (jobs.attach, "job user node chunks pid"),
    "end": (jobs.end, "job hook"),
    "crash": (jobs.crash, "job reason"),
    "startup": (host.startup, ""),
    "periodic": (host.periodic, "jobs hook"),
}


def hook(context: Context, words: list[str]) -> int:
    if len(words) != 1 or words[0] not in EVENTS:
        raise BadInputError(
            f"hook openpbs takes one of {', '.join(EVENTS)}, not {' '.join(words)!r}; "
            "it is for the hook that `cgdev setup openpbs` writes"
        )
    context.insist_on_control("run an OpenPBS hook")
    handle, needed = EVENTS[words[0]]
    call = protocol.parse(sys.stdin.buffer.read(), needed.split())
    try:
        handle(context, call)
    except Exception as error:
        reason = printable(cause_with_path(error))
        if call.chunks:
            events.refused(call.job, call.user, protocol.asked(call), reason)
        else:
            syslog.log(syslog.ERROR, f"{words[0]} failed: {reason}")
        protocol.answer(refusal=reason)
        return error.status if isinstance(error, CgdevError) else CgdevError.status
    protocol.answer(done=True)
    return 0
