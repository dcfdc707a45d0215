import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cgdev.system import codec

TEXT = st.text(st.characters(exclude_categories=()))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None)
@given(VALUES)
def test_it_writes_and_reads_as_the_json_package_does(value):
    assert codec.dumps(value) == json.dumps(value).encode()
    for text in (json.dumps(value), json.dumps(value, indent=2).replace("\n", "\r\n") + " "):
        assert codec.loads(text.encode()) == json.loads(text)


def test_what_it_wrote_is_read_without_the_json_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "json", None)
    value = {"a": [1, 2.5, None, True, "é\udcff"]}
    assert codec.loads(codec.dumps(value) + b"\n") == value


@pytest.mark.parametrize("content", [b"", b"{", b'{"a": 1} x', b'"\xff"', b'"\x01"', b"[1,]"])
def test_what_is_not_json_is_a_value_error(content):
    with pytest.raises(ValueError):
        codec.loads(content)
