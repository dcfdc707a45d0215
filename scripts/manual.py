"""Prints the man page, or a shell's completion, from the command's own parser.

scripts/manual runs it with "man", "bash" or "zsh".
"""

import argparse
import sys
from importlib.resources import files

import shtab
from argparse_manpage.manpage import Manpage

from cgdev.cli import parser
from cgdev.cli.list import COLUMNS

EXAMPLES = {
    "cgdev list": "Show the devices, and the jobs that have them.",
    "cgdev run --gpus 2 --user alice -- python train.py": "Run a command confined to two GPUs.",
    "cgdev explain": "Inside a job, say why it can or cannot use a device.",
    "clush -b -a cgdev check": "Check many nodes, and show those that differ.",
    "cgdev offline gpu3 --reason 'ticket 812'": "Keep a card from new jobs.",
    "cgdev history --device gpu3 --since 7d": "Show who had a card this week, and its faults.",
}
FILES = {
    "/etc/cgdev/cgdev.toml": "The optional configuration.",
    "/run/cgdev/": "The leases, the lock and the caches. They end with the boot.",
    "/var/lib/cgdev/": "The cards' names, those that are out of service, and the history.",
    "/usr/share/cgdev/": "From a package: a sample configuration, alert rules and a check for NHC.",
    "/usr/share/doc/cgdev/": "From a package: the manual.",
}

# The first word of each row. A job's id is another person's text, so no shell expands it.
ROWS = "cgdev {} 2>/dev/null | awk 'NR > 1 {{ print $1 }}'"
WORDS = {
    "devices": ROWS.format("list -o name"),
    "jobs": ROWS.format("jobs"),
    "targets": f"{ROWS.format('jobs')}; {ROWS.format('list -o name')}",
    "columns": f"printf '%s\\n' {' '.join(COLUMNS).lower()}",
    "users": "getent passwd | cut -d: -f1",
}
BASH = """
_cgdev_{name}() {{
  local word before=${{1%"${{1##*[,+]}}"}}
  while IFS= read -r word; do
    [[ $before$word != "$1"* ]] || printf '%s%q\\n' "$before" "$word"
  done < <({command})
}}"""
# With "_files" in its name, shtab has bash treat the answers as files.
BASH_COMMAND = """
_cgdev_files_or_program() {
  if [[ ${COMP_WORDS[COMP_CWORD - 1]} = -- && $1 != */* ]]; then
    compgen -c -- "$1"
  else
    compgen -f -- "$1"
  fi
}"""
ZSH = """
_cgdev_{name}() {{
  compset -P '*[,+]'
  local -a found=(${{(f)"$({command})"}})
  compadd -a found
}}"""
# By an argument's placeholder in the help.
KINDS = {
    **dict.fromkeys(("D", "DEVICE"), "devices"),
    **{"JOB": "jobs", "COLUMNS": "columns", "NAME": "users"},
}


def actions(command):
    for action in command._actions:
        yield action
        if isinstance(action, argparse._SubParsersAction):
            for each in action.choices.values():
                yield from actions(each)


def completion(shell):
    top = parser.build()
    explain = list(actions(top._subparsers._group_actions[0].choices["explain"]))
    for action in actions(top):
        is_either = action in explain and action.dest == "job"
        if kind := "targets" if is_either else KINDS.get(action.metavar):
            action.complete = dict.fromkeys(("bash", "zsh"), f"_cgdev_{kind}")
        elif action.metavar in ("FILE", "DIR"):
            action.complete = shtab.FILE if action.metavar == "FILE" else shtab.DIRECTORY
        elif action.nargs == argparse.REMAINDER:
            action.complete = {"bash": "_cgdev_files_or_program", "zsh": "_default"}
    form, more = (BASH, BASH_COMMAND) if shell == "bash" else (ZSH, "")
    functions = "".join(form.format(name=name, command=line) for name, line in WORDS.items())
    script = shtab.complete(top, shell, preamble={shell: functions + more})
    if shell == "bash":
        # Where it has nothing to offer, bash should offer files as usual.
        script += "\ncomplete -o bashdefault -o default -F _shtab_cgdev cgdev"
    return script + "\n"


def roff(text):
    return "\\&" + text.replace("\\", "\\e").replace("-", "\\-")


def tagged(table):
    return "\n".join(f".TP\n\\fB{roff(tag)}\\fR\n{roff(text)}" for tag, text in table.items())


def man_page():
    top = parser.build()
    top._subparsers.title, top.epilog = "commands", None
    # The common options are listed once, and not again under each command.
    for action in actions(top):
        if action.dest in parser.OPTIONS and action not in top._actions:
            action.help = argparse.SUPPRESS
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                command.description = None  # It repeats the summary.
    sample = files("cgdev").joinpath("data/cgdev.toml").read_text()
    sections = {
        "examples": tagged(EXAMPLES),
        "exit status": tagged(parser.STATUSES),
        "files": tagged(FILES),
        "configuration": "\n".join([".nf", *map(roff, sample.splitlines()), ".fi"]),
    }
    top._manpage = [{"heading": name, "content": text} for name, text in sections.items()]
    page = Manpage(top, format="single-commands-section")
    page.section, page.manual = 8, "System Manager's Manual"
    page.description = "give each batch job its own accelerators"
    return str(page)


print(man_page() if sys.argv[1] == "man" else completion(sys.argv[1]), end="")
