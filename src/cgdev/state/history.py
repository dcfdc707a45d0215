"""history.jsonl: a line for each job that has ended, and for each event in a card's life.

Every user can read the history, like the ledger. Only root may see a job's denials, so those are in
a separate file. A writer holds the lock. A failure to write is logged, and stops no command.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from cgdev.errors import cause_with_path, failing_as
from cgdev.state import store
from cgdev.system import syslog
from cgdev.system.files import closing, make_directory, read_bytes, write_atomically

# A file of this size is renamed to FILE.1, which replaces the previous FILE.1.
MOST_BYTES = 32 << 20
# Card events are few and matter for years, so a rotation carries this many to the new file.
MOST_OLD_EVENTS = 5000
TAIL_BYTES = 1 << 20
EVENT = b'{"event":'
JOB_KEYS = {"job", "user", "uid", "start", "end", "mode", "devices", "denials", "faults", "token"}
EVENT_KEYS = {"event", "time", "device", "id", "detail"}

Entry = dict[str, Any]


def stamp(seconds: float | None = None) -> str:
    """A timestamp in UTC, so that timestamps sort correctly as text."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def event(kind: str, name: str, identity: str, detail: str | None = None) -> Entry:
    return {"event": kind, "time": stamp(), "device": name, "id": identity, "detail": detail}


class History:
    def __init__(self, lib_directory: str) -> None:
        self._path = f"{lib_directory}/history.jsonl"
        self._denials = f"{lib_directory}/history-denials.jsonl"

    def add_events(self, events: list[Entry]) -> None:
        _append(self._path, events, 0o644)

    def add_job(self, entry: Entry) -> None:
        if entry["denials"]:
            _append(
                self._denials, [{key: entry[key] for key in ("token", "end", "denials")}], 0o600
            )
            entry = {**entry, "denials": []}
        _append(self._path, [entry], 0o644)

    def jobs(self, texts: Iterable[str] = ()) -> list[Entry]:
        """The jobs, oldest first. For speed, entries that lack one of `texts` may be left out."""
        found = (entry for entry in _read(self._path, texts) if entry.keys() >= JOB_KEYS)
        # Drop duplicates: a release that was killed after writing its entry is run again.
        jobs = list({(entry["token"], entry["job"]): entry for entry in found}.values())
        if os.geteuid() != 0:
            return [{**entry, "denials": None} for entry in jobs]
        kept = {(x.get("token"), x.get("end")): x.get("denials") for x in _read(self._denials)}
        for entry in jobs:
            entry["denials"] = kept.get((entry["token"], entry["end"]), entry["denials"])
        return jobs

    def latest(self, job: str) -> list[Entry]:
        """The job's entries in the end of the file alone, for a hook that has little time."""
        content = b""
        with suppress(OSError), open(self._path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - TAIL_BYTES))
            content = file.read()
        return [x for x in _entries(content, [job]) if x.keys() >= JOB_KEYS and x["job"] == job]

    def events(self) -> list[Entry]:
        found = (entry for entry in _read(self._path, ["event"]) if entry.keys() >= EVENT_KEYS)
        return sorted(found, key=lambda entry: entry["time"])


def _append(path: str, entries: list[Entry], mode: int) -> None:
    if not entries:
        return
    lines = "".join(f"{json.dumps(entry, separators=(',', ':'))}\n" for entry in entries).encode()
    try:
        make_directory(os.path.dirname(path))
        with suppress(FileNotFoundError):
            if os.path.getsize(path) >= MOST_BYTES:
                _rotate(path, mode)
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        with closing(os.open(path, flags, mode)) as file:
            if not (size := os.fstat(file).st_size):
                os.fchmod(file, mode)
            is_torn = bool(size) and os.pread(file, 1, size - 1) != b"\n"
            rest = b"\n" + lines if is_torn else lines
            while rest:
                rest = rest[os.write(file, rest) :]
    except OSError as error:
        syslog.log(syslog.WARNING, f"cannot write to the history: {cause_with_path(error)}")


def _rotate(path: str, mode: int) -> None:
    events = []
    with suppress(FileNotFoundError):
        events = [line for line in read_bytes(f"{path}.1").split(b"\n") if line.startswith(EVENT)]
    os.rename(path, f"{path}.1")
    carried = b"".join(line + b"\n" for line in events[-MOST_OLD_EVENTS:])
    write_atomically(path, carried, mode=mode, locked=True)


def _read(path: str, texts: Iterable[str] = ()) -> Iterator[Entry]:
    texts = list(texts)
    for each in (f"{path}.1", path):
        content = b""
        with failing_as(f"cannot read {each}"), suppress(FileNotFoundError):
            store.require_trust(each)
            content = read_bytes(each)
        yield from _entries(content, texts)


def _entries(content: bytes, texts: list[str]) -> Iterator[Entry]:
    lines, decode = content.decode(errors="replace").split("\n"), json.JSONDecoder().raw_decode
    for text in (json.dumps(text)[1:-1] for text in texts):
        lines = [line for line in lines if text in line]
    for line in lines:
        try:
            entry = decode(line)[0]
        except ValueError:
            continue  # A full disk or a crash has cut the line short.
        if isinstance(entry, dict):
            yield entry
