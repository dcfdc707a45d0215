import json
import os
import re
from pathlib import Path

import pytest

import cgdev
from cgdev import ConfigError, config
from cgdev.config import schema
from cgdev.context import Context
from cgdev.system import serial

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(block, id=f"{page.name}-{number}")
    for page in PAGES
    for number, block in enumerate(re.findall(r"```toml\n(.*?)```", page.read_text(), re.S))
]
PLAIN = 'policy = "strict"  # é\nallow = ["/dev/fuse", "c 10:200 rw"]\n[rdma]\nexclusive = true\n'


@pytest.mark.parametrize("example", EXAMPLES)
def test_every_example_in_the_docs_loads_and_sets_something(example):
    parsed = schema.parse(example.encode())
    assert config.restore(json.loads(json.dumps(serial.dump(parsed)))) == parsed != config.Config()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('polcy = "strict"', "did you mean 'policy'"),
        ('Policy = "strict"', "did you mean 'policy'"),
        ("[rdma]\nexclusiv = true", "did you mean 'rdma.exclusive'"),
        ("[rmda]\nexclusive = true", "did you mean 'rdma'"),
        ("exclusive = true", "did you mean 'rdma.exclusive'"),
        ('[rdma]\nmode = "audit"', "goes above the first [table]"),
        ('[family.fpga]\npci = ["10ee:5001"]\nnode = ["drm/*"]', "did you mean 'nodes'"),
    ],
)
def test_a_misspelt_key_is_an_error_that_suggests_the_right_one(text, said):
    with pytest.raises(ConfigError, match=re.escape(said)):
        schema.parse(text.encode())


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('policy = "open"', "must be 'accelerators' or 'strict'"),
        ('[rdma]\nexclusive = "true"', "without quotes"),
        ('allow = "/dev/fuse"', "must be a list"),
        ('allow = ["a *:* rwm"]', "not a path or a rule"),
        ('allow = ["c *:5 r"]', "a minor needs a major"),
        ('allow = ["c 5000:0 r"]', "majors end at 4095"),
        ("rdma = true", "must be a table"),
        ('[rdma.env]\n"A;B" = "x"', "not a variable's name"),
        ('[family.gpu]\npci = ["10ee:5001"]\nnodes = ["drm/*"]', "leave gpu, npu and nic"),
        ('[family.fpga]\npci = ["10ee:5001"]', "family.fpga.nodes is missing"),
        ('[faults]\nxid94 = "card"', "no code like 'xid-94'"),
        ('[faults]\nxid-94 = "gpu"', "must give xid-94 'card', 'job' or 'unknown'"),
        ('[family.fpga]\nnodes = ["drm/card0"]', "pci is missing, and 'drm/card0' needs it"),
        ("policy = strict", "line 1"),
        ("allow = " + "[" * 5000, "nested too deeply"),
        ("#" * (2 << 20), "limit of 1 MiB"),
    ],
    ids=lambda value: value[:24],
)
def test_a_wrong_value_is_named(text, said):
    with pytest.raises(ConfigError, match=re.escape(said)):
        schema.parse(text.encode())


def test_all_faults_are_reported_at_once():
    with pytest.raises(ConfigError, match=r"polcy.*mode must be"):
        schema.parse(b'polcy = "strict"\nmode = "lax"')


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_file_may_be_saved_by_any_editor(encoding, newline):
    loaded = schema.parse(PLAIN.replace("\n", newline).encode(encoding))
    allow = ("/dev/fuse", "c 10:200 rw")
    assert loaded == config.Config(policy="strict", allow=allow, rdma_exclusive=True)


def test_emptying_a_file_that_others_can_write_does_not_turn_its_policy_off(root_bench):
    root_bench.config.chmod(0o666)
    with pytest.raises(ConfigError, match="others can write"):
        cgdev.Node(config=root_bench.config)
    assert Context(config=os.devnull).config == config.Config()


@pytest.mark.parametrize("layout", ["[rdma.env]\nA = {}\nB = 'x=1'", 'rdma.env = {{A={},B="x=1"}}'])
@pytest.mark.parametrize("number", ["1.10", "0x10", "3", "-1", "1e3", "inf"])
def test_a_variable_is_a_number_as_it_was_written(layout, number):
    assert schema.parse(layout.format(number).encode()).rdma_env == {"A": number, "B": "x=1"}
