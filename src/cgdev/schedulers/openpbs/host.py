"""The events of the host: keep PBS from sending what it cannot run, and clear up after PBS.

The hook makes each change, as it needs no privilege at the server for that.
"""

from __future__ import annotations

from cgdev.cgroups import mounts
from cgdev.context import Context
from cgdev.errors import CgdevError, warn
from cgdev.jobs import release
from cgdev.schedulers import client, outages
from cgdev.schedulers.openpbs import counts, held, protocol, server
from cgdev.schedulers.openpbs.protocol import SCHEDULER, HookCall
from cgdev.state.stages import Stages
from cgdev.system import syslog

# The daemon lists a job only once the server has committed it, some time after its begin.
COMMIT_SECONDS = 600


def startup(context: Context, call: HookCall) -> None:
    publish(context, call, must_ask=True)
    _resume(context)


def periodic(context: Context, call: HookCall) -> None:
    known, listed = protocol.known_to_hook(context, call), set(call.jobs)
    release.sweep(context, lambda lease: known(lease) and lease.job not in listed)
    Stages(context.run_directory, SCHEDULER).forget_all_but(listed, context.now() - COMMIT_SECONDS)
    publish(context, call, must_ask=False)
    _resume(context)
    held.explain(context, listed)


def after_failure(context: Context, call: HookCall, error: CgdevError) -> None:
    """PBS tries a rejected job again at once, and holds it after 21 tries. This raises nothing."""
    reason = outages.reason_for(call.job, error)
    held.note(context, call.job, reason)
    if not call.vnodes:
        return  # An older hook changes nothing in a begin.
    try:
        try:
            _rehearse(context)
        except CgdevError:
            outages.Outages(context, SCHEDULER).add(call.node, reason, {})
            protocol.answer(offline=server.new_comments(call.node, reason))
        else:
            publish(context, call, must_ask=True)
    except (CgdevError, OSError) as trouble:
        syslog.complain(f"PBS may send job={call.job} here again: {trouble}")


def _rehearse(context: Context) -> None:
    """Raise what would fail every job here."""
    context.scan(), context.ledger(), mounts.for_jobs(context.cgroup_parent)


def publish(context: Context, call: HookCall, must_ask: bool) -> None:
    changes = counts.changes(context, call.node or client.host_name(), call.vnodes, must_ask)
    # An older hook reads `counts`, and only on a host of one vnode.
    protocol.answer(vnodes=changes, counts=next(iter(changes.values()), {}))


def _resume(context: Context) -> None:
    def undo(host: str, note: outages.Note) -> bool:
        comments = server.new_comments(host, None, note["reasons"])
        protocol.answer(online=comments)
        return bool(comments)

    for finding in outages.Outages(context, SCHEDULER).resume(lambda *_: _rehearse(context), undo):
        if finding.severity != "ok":
            warn(finding.message)
