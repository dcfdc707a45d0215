"""`cgdev history`: picks the jobs and the events that a person asks about, and sums them up."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from cgdev.context import Context
from cgdev.errors import BadInputError, CgdevError, NeedsRootError
from cgdev.hardware.inventory import Inventory
from cgdev.health import offline
from cgdev.jobs import release
from cgdev.plan.placement import UnknownNameError
from cgdev.state.history import Entry, History
from cgdev.state.lease import matches_job_id
from cgdev.system import accounts


class Query(NamedTuple):
    job: str | None = None
    device: str | None = None
    user: str | None = None
    # Timestamps from `history.stamp`. A job matches if it ran at any time between the two.
    since: str | None = None
    until: str | None = None


class Answer(NamedTuple):
    jobs: list[Entry]
    # For a device: its events, and how often its jobs had each fault, by user.
    events: list[Entry]
    faults: list[dict[str, Any]]


def ask(context: Context, query: Query) -> Answer:
    context.require_this_machine("show the history")
    if (history := context.history()) is None:
        raise BadInputError("a sysroot has a history only with --state-dir")
    user, uid = query.user, None if query.user is None else accounts.as_uid(query.user)
    if os.geteuid() != 0:
        if user is not None and uid != os.geteuid():
            raise NeedsRootError("only root can see another user's history")
        user, uid = None, os.geteuid()
    with suppress(CgdevError):  # The history is wanted most when other state is damaged.
        release.current_ledger(context)
    ids = [] if query.device is None else _ids(context, history, query.device)
    since, until = query.since or "", query.until or "9"

    cards = {each.partition("/")[0] for each in ids}
    jobs = history.jobs([query.job] if query.job else cards if len(cards) == 1 else ())
    if query.job is not None:
        jobs = [x for x in jobs if matches_job_id(x["job"], query.job)]
    if user is not None or uid is not None:
        jobs = [x for x in jobs if (user and x["user"] == user) or x["uid"] == uid is not None]
    if query.since or query.until:
        jobs = [x for x in jobs if x["end"] >= since and x["start"] <= until]
    if not ids:
        return Answer(jobs, [], [])
    jobs = [x for x in jobs if any(_is_among(device["id"], ids) for device in x["devices"])]
    events = [x for x in history.events() if _is_among(x["id"], ids)]
    # Hide other users' fault events, which name their jobs.
    events = [x for x in events if os.geteuid() == 0 or x.get("uid", uid) == uid]
    events = [{key: value for key, value in x.items() if key != "uid"} for x in events]
    return Answer(jobs, [x for x in events if since <= x["time"] <= until], _by_user(jobs, ids))


def _ids(context: Context, history: History, selector: str) -> list[str]:
    """A name means the card that has the name now. A removed card is found by its own id."""
    try:
        inventory = offline.inventory_for(context, selector)
        return offline.marked_as(inventory, selector)[1]
    except UnknownNameError:
        known = {x["id"] for x in history.events()}
        if ids := [each for each in known if each.lower() == selector.strip().lower()]:
            return ids
        raise


def _is_among(identity: str, ids: list[str]) -> bool:
    """A card's history includes its partitions', and a partition's includes its card's."""
    return identity in ids or any(
        identity.startswith(f"{each}/") or each.startswith(f"{identity}/") for each in ids
    )


def _by_user(jobs: list[Entry], ids: list[str]) -> list[dict[str, Any]]:
    """Count faults by user: a bad card fails under many users, and a bad job on many cards."""
    rows: dict[tuple[str, ...], dict[str, Any]] = {}
    for job in jobs:
        for fault in (fault for fault in job["faults"] if _is_among(fault["id"], ids)):
            about = {"code": fault["code"], "blame": fault["blame"], "user": job["user"]}
            row = rows.setdefault(tuple(map(str, about.values())), {**about, "jobs": 0, "count": 0})
            row["jobs"] += 1
            row["count"] += fault["count"]
    return [rows[key] for key in sorted(rows)]


def denials(context: Context, jobs: Iterable[Entry]) -> list[dict[str, Any]]:
    """The denials by device file, most frequent first. `allow` is null for an accelerator."""
    seen: dict[str, list[tuple[Entry, Entry]]] = {}
    for job in jobs:
        for denial in job["denials"] or ():
            file = denial["path"] or f"{denial['type']} {denial['major']}:{denial['minor']}"
            seen.setdefault(file, []).append((job, denial))
    inventory = context.scan(remember=False) if seen else None
    rows: list[dict[str, Any]] = [
        {
            "file": file,
            "count": sum(denial["count"] for _, denial in pairs),
            "jobs": len(pairs),
            "users": len({job["user"] for job, _ in pairs}),
            "allow": file if inventory and _is_ordinary(inventory, pairs[-1][1]) else None,
        }
        for file, pairs in seen.items()
    ]
    return sorted(rows, key=lambda row: (-row["count"], row["file"]))


def _is_ordinary(inventory: Inventory, denial: Entry) -> bool:
    """Is this no accelerator's file? Use its current numbers, as a reboot can change a major."""
    node = inventory.machine.node(denial["path"]) if denial["path"] else None
    numbers = (node.major, node.minor) if node else (denial["major"], denial["minor"])
    controls = (n for nodes in inventory.control_files.values() for n in nodes)
    if denial["type"] != "c":
        return True
    if numbers in {(n.major, n.minor) for n in controls}:
        return False
    let_through = {(n.major, n.minor) for n in inventory.non_accelerators()}
    return numbers[0] not in inventory.withheld or numbers in let_through
