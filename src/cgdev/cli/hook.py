"""cgdev hook

A scheduler's words are in part a user's, such as a job's name. argparse would act on one that
is "--" or starts with a dash, so it sees only the calls that `recognise` does not take.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from cgdev.context import FLAGS, OPTIONS, Context
from cgdev.schedulers import interface
from cgdev.system import syslog

if TYPE_CHECKING:
    import argparse


def recognise(argv: Sequence[str]) -> Callable[[], int] | None:
    """If this is `[OPTIONS] hook [OPTIONS] SCHEDULER WORD...`, the call that carries it out."""
    flags = {flag: name for name, flag in FLAGS.items()}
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
    if len(names) != 2 or names[1] not in interface.SCHEDULERS:
        return None
    return lambda: _run(options, names[1], list(words))


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    command = add("hook", _hook)
    command.add_argument("scheduler", choices=tuple(interface.SCHEDULERS))
    command.add_argument("words", nargs="*", metavar="WORD", help="as the hook script passes them")


def _hook(arguments: argparse.Namespace) -> int:
    options = {name: value for name, value in vars(arguments).items() if name in OPTIONS}
    return _run(options, arguments.scheduler, arguments.words)


def _run(options: dict[str, Any], scheduler: str, words: list[str]) -> int:
    context = Context(**options, on_fallback=syslog.complain)
    return int(interface.load(scheduler, "hook").run(context, words))
