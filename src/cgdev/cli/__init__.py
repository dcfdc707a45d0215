"""The cgdev command. `parser.COMMANDS` says which module has each subcommand."""

from __future__ import annotations

import gc
import signal
import sys
import warnings
from collections.abc import Sequence

from cgdev.cli import hook, streams
from cgdev.errors import NodeFaultError, cause, printable
from cgdev.system import syslog

RUN_FAILED = 125
INTERRUPTED, READER_GONE = 128 + signal.SIGINT, 128 + signal.SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """With no `argv`, the command takes over this process's streams and signals."""
    if argv is not None:
        try:
            return _run(argv)
        except KeyboardInterrupt:
            return INTERRUPTED
        finally:
            sys.stdout.flush()
    streams.use_utf8()
    output = streams.take_over()
    try:
        try:
            status = _run(sys.argv[1:])
        except SystemExit as leaving:  # argparse has printed the help, or a usage error.
            status = int(leaving.code or 0)
        sys.stdout.flush()
    except KeyboardInterrupt:
        # A shell leaves its loop only if the command has died of the signal.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
        return INTERRUPTED
    gc.freeze()  # The process is about to exit, and need not look for garbage first.
    if isinstance(output.failure, BrokenPipeError):
        return status or READER_GONE  # A reader such as `head` has exited: no message.
    if output.failure:
        say(f"cannot write the output: {cause(output.failure)}")
        return status or NodeFaultError.status
    return status


def _run(words: Sequence[str]) -> int:
    runs_a_job = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: say(f"warning: {message}")
            if hook_call := hook.recognise(words):
                return hook_call()
            from cgdev.cli import parser

            arguments = parser.parse(words)
            runs_a_job = arguments.subcommand == "run"
            return arguments.main(arguments) or 0
    except Exception as error:
        failure = syslog.explained(error)
        say(str(failure))
        return RUN_FAILED if runs_a_job else failure.status


def say(message: str) -> None:
    """One line on standard error."""
    print(f"cgdev: {printable(message)}", file=sys.stderr, flush=True)
