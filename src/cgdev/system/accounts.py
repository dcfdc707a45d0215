"""Users, by the directory service and by a process's own ids."""

from __future__ import annotations

import os
import pwd
from collections.abc import Iterable
from typing import NamedTuple

FIRST_ORDINARY_UID, LAST_UID = 1000, (1 << 32) - 2


class Account(NamedTuple):
    """Real ids, which are the ones that access(2) and the guard go by."""

    uid: int
    gid: int
    groups: list[int]
    name: str = ""
    home: str = ""

    @property
    def variables(self) -> dict[str, str]:
        return {"HOME": self.home, "USER": self.name, "LOGNAME": self.name}


def find(user: str) -> Account | None:
    try:
        entry = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    except (KeyError, ValueError, OverflowError):
        return None
    groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
    return Account(entry.pw_uid, entry.pw_gid, groups, entry.pw_name, entry.pw_dir)


def uid_of(user: str) -> int | None:
    try:
        return pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        return None


def as_uid(user: str) -> int | None:
    """The uid for a name or a number. A number need not have an account."""
    return int(user) if user.isdecimal() else uid_of(user)


def user_of(uid: int) -> str | None:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return None


def service_uids(users: Iterable[str]) -> set[int]:
    """The uids of the accounts that the site names. Names that this node lacks are skipped."""
    return {uid for uid in map(as_uid, users) if uid is not None}


def user_name(uid: int) -> str:
    return user_of(uid) or f"uid {uid}"


def become(uid: int | None, gid: int | None, groups: list[int] | None) -> None:
    """Change this process's ids permanently. An id that is None stays unchanged."""
    if groups is not None:
        os.setgroups(groups)
    if gid is not None:
        os.setresgid(gid, gid, gid)
    if uid is not None:
        os.setresuid(uid, uid, uid)
