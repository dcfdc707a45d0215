"""Streams that cannot be written, and text in any locale and script."""

import os
import pty
import subprocess

import pytest

from support.bench import run
from support.marks import only_v2

pytestmark = only_v2


@pytest.fixture(params=["full", "broken-pipe"])
def sink(request):
    if request.param == "full":
        descriptor = os.open("/dev/full", os.O_WRONLY)
    else:
        reader, descriptor = os.pipe()
        os.close(reader)
    yield request.param, descriptor
    os.close(descriptor)


def status(command, **streams):
    variables = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
    return subprocess.call(command, env=variables, **streams)


def test_a_message_that_is_lost_changes_no_status(kernel, sink):
    kernel.configure('allow = ["/dev/nvidia0"]')  # Each grant warns of it.
    cases = [
        (["grant", "j", "--gpus=4"], 0),
        (["run", "sh", "-c", "exit 7"], 7),
        (["grant", "k", "--gpus=1"], 75),
        (["grant"], 2),
    ]
    assert [status(kernel.command(*words), stderr=sink[1]) for words, _ in cases] == [
        expected for _, expected in cases
    ]


@pytest.mark.parametrize("words", [["list", "--json"], ["metrics"], ["--help"]])
def test_output_that_is_lost_is_a_failure(kernel, sink, words, capfd):
    expected = {"full": 69, "broken-pipe": 141}[sink[0]]
    assert status(kernel.command(*words), stdout=sink[1]) == expected
    assert ("cannot write the output" in capfd.readouterr().err) == (expected == 69)


def test_text_is_utf_8_in_a_latin_1_locale(kernel, tmp_path):
    if run(["localedef", "-ien_US", "-fISO-8859-1", tmp_path / "latin"], None).returncode:
        pytest.skip("needs the sources of the locales")
    latin = {"env": {"LOCPATH": str(tmp_path), "LC_ALL": "latin"}, "encoding": "utf-8"}
    assert run(["/usr/bin/locale", "charmap"], **latin).stdout == "ISO-8859-1\n"
    kernel.node.grant("josé", gpus=1, user="Łukasz")
    for command in ("list", "jobs", "metrics"):
        shown = kernel.cgdev(command, **latin).stdout
        assert "josé" in shown and "Łukasz" in shown
    echo = ["run", "--", "/bin/sh", "-c", 'echo "$0 $LC_ALL $PYTHONUTF8"', "Ł"]
    assert kernel.cgdev(*echo, **latin).stdout == "Ł latin \n"
    kernel.cgdev("release", "josé", **latin)
    assert kernel.node.jobs() == []


def test_any_scripts_spaces_are_text_and_its_tables_line_up(kernel):
    reason = "ventilateur\xa0: 交換\u3000待ち"
    kernel.cgdev("offline", "gpu3", "--reason", reason)
    assert reason in kernel.cgdev("list").stdout
    kernel.node.grant("訓練", devices="gpu0")
    kernel.node.grant("abcd", devices="gpu1")
    rows = kernel.cgdev("list", "-o", "jobs,name").stdout.splitlines()
    assert rows[1:3] == ["訓練  gpu0", "abcd  gpu1"]
    for bad in ("a\nb", "a\u2028b", "a\u202eb", "a\x9bb"):
        assert "one line" in kernel.cgdev("offline", "gpu3", "--reason", bad, status=65).stderr


@pytest.mark.parametrize("command", ["list", "check"])
def test_a_terminal_of_no_columns_still_gets_the_text(kernel, command):
    terminal, far_end = pty.openpty()
    variables = {**os.environ, "COLUMNS": "0", "LINES": "0"}
    subprocess.run(kernel.command(command), stdout=far_end, env=variables, check=True)
    os.write(far_end, b"the end")
    assert b"gpu" in os.read(terminal, 4096).lower()
    for end in (terminal, far_end):
        os.close(end)
