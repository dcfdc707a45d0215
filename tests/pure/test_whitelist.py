import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cgdev.model.whitelist import ALL, READ, WRITE, Rule, Whitelist, everything_but

majors = st.integers(1, 6)
accesses = st.integers(1, ALL)
kinds = st.sampled_from("cb")
rules = st.one_of(
    st.builds(lambda k, m, n, a: Rule(k, m, m, n, a), kinds, majors, st.integers(0, 2), accesses),
    st.builds(lambda k, m, n, a: Rule(k, m, m + n, None, a), kinds, majors, majors, accesses),
)


def covers(rule, kind, major, minor):
    return rule.type == kind and rule.first <= major <= rule.last and rule.minor in (None, minor)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(rules, max_size=8))
def test_a_device_gets_the_union_of_its_rules_from_one_rule(given_rules):
    whitelist = Whitelist(given_rules)
    for device in [(k, major, minor) for k in "cb" for major in range(14) for minor in range(4)]:
        union = 0
        for rule in given_rules:
            union |= rule.access if covers(rule, *device) else 0
        assert whitelist.access(*device) == union
        assert max((r.access for r in whitelist.rules if covers(r, *device)), default=0) == union


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(rules, max_size=8))
def test_the_text_in_a_lease_gives_the_same_whitelist(given_rules):
    normal = Whitelist(given_rules).rules
    assert Whitelist(Rule.parse(str(rule)) for rule in normal).rules == normal


def test_read_here_and_write_there_make_read_write():
    whitelist = Whitelist(map(Rule.parse, ["c 195:* r", "c 195:1 w"]))
    assert whitelist.allows("c", 195, 1, READ | WRITE)
    assert not whitelist.allows("c", 195, 0, READ | WRITE)


def test_everything_but_some_majors():
    spelt = [str(rule) for rule in everything_but({195, 196, 511})]
    assert spelt == ["c 1-194:* rwm", "c 197-510:* rwm", "b *:* rwm"]


@pytest.mark.parametrize("text", ["a", "a 195:0 r", "c 195 rw", "c 1:3 x", ""])
def test_what_the_kernel_would_misread_is_no_rule(text):
    with pytest.raises(ValueError, match="not a device rule"):
        Rule.parse(text)
