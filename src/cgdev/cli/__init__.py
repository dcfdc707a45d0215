"""The cgdev command. `parser.COMMANDS` says which module has each subcommand."""

from __future__ import annotations

import gc
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress

from cgdev.cli import hook
from cgdev.errors import printable
from cgdev.system import syslog

RUN_FAILED = 125


def main(argv: Sequence[str] | None = None) -> int:
    reopen_closed_streams()
    words = sys.argv[1:] if argv is None else argv
    runs_a_job = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: say(f"warning: {message}")
            hook_call = hook.recognise(words)
            if hook_call:
                status = hook_call()
            else:
                from cgdev.cli import parser

                arguments = parser.parse(words)
                runs_a_job = arguments.subcommand == "run"
                status = arguments.main(arguments)
        sys.stdout.flush()
        if argv is None:
            gc.freeze()  # The process is about to exit, and need not look for garbage first.
        return status
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        failure = syslog.explained(error)
        say(str(failure))
        return RUN_FAILED if runs_a_job else failure.status


def say(message: str) -> None:
    """One line on standard error."""
    with suppress(OSError):  # The exit status still tells.
        print(f"cgdev: {printable(message)}", file=sys.stderr, flush=True)


def reopen_closed_streams() -> None:
    """Some hooks start with streams closed, whose place the next file opened would take."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name, number in (("stdout", 1), ("stderr", 2)):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(number, "w", closefd=False))
