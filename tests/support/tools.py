"""A tool can be installed and still not work, so each is tried before a test relies on it."""

import functools
import subprocess

import pytest


@functools.cache
def _works(command, given):
    try:
        done = subprocess.run(command, input=given, text=True, capture_output=True, check=False)
    except OSError:
        return False
    return done.returncode == 0


def need(what, *command, given=""):
    if not _works(command, given):
        pytest.skip(f"needs {what}")


def need_compiler(*headers, compiler="cc"):
    source = "".join(f"#include <{header}>\n" for header in headers)
    need(
        f"{compiler} with {', '.join(headers)}", compiler, "-fsyntax-only", "-xc", "-", given=source
    )


def need_strace():
    need("strace, and leave to use ptrace", "strace", "-e", "inject=mkdirat:error=EIO", "true")
