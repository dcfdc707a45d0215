"""The setup command, and the reading of a hook's call."""

import ast
import json
import shlex

import pytest

from cgdev.errors import BadInputError
from cgdev.schedulers.openpbs import protocol, setup


def request(node, *chunks):
    wish = protocol.request(protocol.HookCall(node=node, chunks=list(chunks)))
    return wish.gpus, wish.npus


def test_a_hosts_request_is_the_sum_of_its_own_chunks():
    assert request("n1", ("n1", 1, 0), ("n10", 4, 4), ("n1[0]", 1, 2), ("n1-x", 4, 4)) == (2, 2)
    assert request("n1", ("N1.example.org", 2, 0), ("n2.example.org", 1, 0)) == (2, 0)
    assert request("n1", ("n1", 2, 0), ("n1.elsewhere", 1, 0)) == (2, 0)
    assert request("n1", ("an-alias", 0, 0)) == (0, 0)


@pytest.mark.parametrize("vnodes", [["an-alias"], ["n1.east", "n1.west"]])
def test_a_job_does_not_lose_its_devices_to_a_name_in_silence(vnodes):
    with pytest.raises(BadInputError, match="cannot tell which of the job's vnodes"):
        request("n1", *((vnode, 1, 0) for vnode in vnodes))


@pytest.mark.parametrize(
    ("words", "call", "reason"),
    [
        ([], {}, "takes one of begin, launch"),
        (["end"], "{", "is not JSON"),
        (["end"], [], "is not a JSON object"),
        (["end"], {"hook": "1"}, "no valid job, hook"),
        (["begin"], {"job": "1", "user": "a", "node": "n", "chunks": [["n"]]}, "no valid chunks"),
        (["begin"], {"job": "../1", "user": "a", "node": "n", "chunks": []}, "has a slash"),
    ],
)
def test_a_bad_call_is_named(root_bench, words, call, reason):
    text = call if isinstance(call, str) else json.dumps(call)
    done = root_bench.cgdev("hook", "openpbs", *words, input=text, status=65)
    assert reason in done.stdout + done.stderr


def test_any_path_stays_text_in_the_hook_and_in_the_instructions():
    command = ["/opt/a b/python", '--config=/"x", "\\n\n@SIGNATURE@é\udcff😀', "'"]
    plan = setup.plan(command, "/a dir's/$HOME")
    tree = ast.parse(plan.files[0].text, feature_version=(3, 6))
    values = {n.targets[0].id: n.value for n in tree.body if isinstance(n, ast.Assign)}
    assert ast.literal_eval(values["COMMAND"]) == command
    (line,) = (line for line in plan.instructions.splitlines() if "import hook" in line)
    assert shlex.split(line)[-1] == "/a dir's/$HOME/cgdev_hook.py"


def test_setup_installs_and_removes_its_own_file_only(root_bench):
    directory = root_bench.directory
    hook = directory / "cgdev_hook.py"
    printed = root_bench.cgdev("setup", "openpbs").stdout
    assert not hook.exists()
    root_bench.cgdev("setup", "openpbs", "--install", directory, umask=0o077)
    assert hook.read_text() in printed
    assert (hook.stat().st_uid, hook.stat().st_mode & 0o777) == (0, 0o644)
    root_bench.cgdev("setup", "openpbs", "--remove", directory)
    assert not hook.exists()

    hook.write_text("# the site's\n")
    refused = root_bench.cgdev("setup", "openpbs", "--install", directory, status=65)
    assert "is the site's own" in refused.stderr
    assert hook.read_text() == "# the site's\n"
