"""The command's text and its standard streams."""

from __future__ import annotations

import io
import os
import sys
from typing import TYPE_CHECKING

from cgdev.system.files import read_bytes

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class Stream(io.FileIO):
    """Records a failed write in place of raising, so that the command and Python's exit finish."""

    failure: OSError | None = None

    def write(self, content: ReadableBuffer, /) -> int:
        try:
            if self.failure is None:
                return os.write(self.fileno(), content)
        except OSError as error:
            self.failure = error
        return memoryview(content).nbytes


def use_utf8() -> None:
    """Restart Python in UTF-8 mode if need be. It fixes the encoding of paths as it starts."""
    if sys.getfilesystemencoding() != "utf-8" and "utf8" not in sys._xoptions:
        name, *words = read_bytes("/proc/self/cmdline").split(b"\0")[:-1]
        os.execv(sys.executable, [name, b"-X", b"utf8", *words])


def take_over() -> Stream:
    """Replace sys.stdout and sys.stderr. Returns the raw stream below the new sys.stdout."""
    # Some hooks start with a standard stream closed. The next file opened would take its number.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    output, errors = (Stream(number, "w", closefd=False) for number in (1, 2))
    sys.stdout = _as_text(output, "surrogateescape", by_line=output.isatty())
    sys.stderr = _as_text(errors, "backslashreplace", by_line=True)
    return output


def _as_text(stream: Stream, errors: str, by_line: bool) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BufferedWriter(stream), "utf-8", errors, line_buffering=by_line)
