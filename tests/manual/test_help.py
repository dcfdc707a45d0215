"""--help, the man page and the completion."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from cgdev.cli import parser
from cgdev.config import schema
from support.bench import CGDEV, run
from support.marks import only_v2


@pytest.fixture(scope="module")
def share(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("prefix")
    script = Path(__file__).parents[2] / "scripts/manual"
    run([script, prefix], env={**os.environ, "PYTHON": sys.executable})
    return prefix / "share"


def test_the_help_has_each_command_once_in_a_group():
    shown = run([*CGDEV, "--help"]).stdout
    groups = [re.findall(r"(?m)^  ([a-z]+)  ", part) for part in shown.split("\n\n")]
    assert sorted(name for group in groups for name in group) == sorted(parser.COMMANDS)
    assert max(map(len, groups)) <= 6


def test_the_man_page_has_the_commands_examples_files_keys_and_statuses(share):
    page = re.sub(r"\\f.|\\&", "", (share / "man/man8/cgdev.8").read_text().replace("\\-", "-"))
    sections = dict(part.split("\n", 1) for part in page.split("\n.SH ")[1:])
    assert all(f"cgdev {name}" in page for name in parser.COMMANDS)
    assert page.count("in place of /etc/cgdev/cgdev.toml") == 1
    assert all(key.rpartition(".")[2] in sections["CONFIGURATION"] for key in schema.KEYS)
    assert "/var/lib/cgdev/" in sections["FILES"] and "needs root" in sections["EXIT STATUS"]
    examples = re.findall(r"(?m)^(?:clush .*)?cgdev (.*)", sections["EXAMPLES"])
    assert len([parser.parse(shlex.split(example)) for example in examples]) >= 5


@pytest.fixture
def on_path(kernel):
    (kernel.directory / "bin").mkdir()
    (kernel.directory / "bin/cgdev").write_text(f'#!/bin/sh\n{shlex.join(kernel.command())} "$@"')
    (kernel.directory / "bin/cgdev").chmod(0o755)
    (kernel.directory / "train.py").touch()
    for job in ("102.server", "$(touch${IFS}ran)"):
        kernel.node.grant(job)
    variables = {**os.environ, "PATH": f"{kernel.directory}/bin:{os.environ['PATH']}"}
    yield {"env": variables, "cwd": kernel.directory}
    assert not (kernel.directory / "ran").exists()


@pytest.mark.slow
@only_v2
def test_bash_completes_commands_files_devices_jobs_and_columns(share, on_path):
    def completed(line):
        program = '. "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); '
        program += '_shtab_cgdev; echo "${COMPREPLY[@]}"'
        file = share / "bash-completion/completions/cgdev"
        return run(
            ["bash", "-c", program, file, "cgdev", *line.split(" ")], **on_path
        ).stdout.split()

    assert set(parser.COMMANDS) <= set(completed(""))
    for line, expected in {
        "check --re": ["--repair"],
        "guard s": ["status"],
        "--config cg": ["cgdev.toml"],
        "run -- python tr": ["train.py"],
        "run --gpus 1 -- cgdev": ["cgdev"],
        "explain npu3": ["npu3"],
        "offline np": ["npu0", "npu1", "npu2", "npu3"],
        "run --device gpu0,gpu3": ["gpu0,gpu3"],
        "release ": ["102.server", r"\$\(touch\$\{IFS\}ran\)"],
        "list -o +name,uu": ["+name,uuid"],
    }.items():
        assert list(dict.fromkeys(completed(line))) == expected, line


@only_v2
def test_zsh_reads_its_file_and_is_given_the_same_words(share, on_path):
    zsh = shutil.which("zsh") or pytest.skip("needs zsh")
    stand_ins = 'compdef() { }; compset() { }; compadd() { print -rl -- "${(@P)2}" }'
    program = f'{stand_ins}; . "$0"; _cgdev_jobs; _cgdev_devices'
    words = run([zsh, "-fc", program, share / "zsh/site-functions/_cgdev"], **on_path).stdout
    assert words.split()[:3] == ["102.server", "$(touch${IFS}ran)", "gpu0"]
