"""cgdev hook

A hook call never meets argparse. The scheduler's words can be empty or start with a dash, and
the import would take a sixth of a job's start.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from cgdev import schedulers
from cgdev.context import OPTIONS, Context

if TYPE_CHECKING:
    import argparse


def recognise(argv: Sequence[str]) -> Callable[[], int] | None:
    """If this is `[OPTIONS] hook [OPTIONS] SCHEDULER WORD...`, the call that carries it out."""
    flags = {f"--{name.replace('_', '-')}": name for name in OPTIONS}
    options: dict[str, str] = {}
    names: list[str] = []
    words = iter(argv)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag in flags:
            options[flags[flag]] = value if equals else next(words, "")
            continue
        names.append(word)
        if names != ["hook"]:
            break
    if len(names) != 2 or names[1] not in schedulers.NAMES:
        return None
    name = f"cgdev.schedulers.{names[1]}"
    return lambda: int(__import__(name, fromlist=["hook"]).hook(Context(**options), list(words)))


def add_arguments(command: argparse.ArgumentParser) -> None:
    """For help and usage errors: `recognise` takes every call that is well formed."""
    command.add_argument("scheduler", choices=schedulers.NAMES)
    command.add_argument("words", nargs="*", metavar="WORD", help="as the hook script passes them")
