"""Assembles a whitelist into a cgroup v2 device program. It makes no system call.

Each rule becomes one block that falls through to the next, and the last block refuses. Jumps
never leave a block, so their 16-bit offsets hold for any number of rules.
"""

from __future__ import annotations

import struct
import sys

from cgdev.whitelist import ALL, LAST_MAJOR, Rule, Whitelist

LOAD_WORD = 0x61
MOVE, MOVE_REGISTER, AND, SHIFT_RIGHT = 0xB7, 0xBF, 0x57, 0x77
JUMP_IF_DIFFERENT, JUMP_IF_ABOVE, JUMP_IF_BELOW, JUMP_IF_ANY_BIT = 0x55, 0x25, 0xA5, 0x45
EXIT = 0x95

RESULT, CONTEXT, TYPE, ACCESS, MAJOR, MINOR = range(6)
TYPES = {"b": 1, "c": 2}


def assemble(whitelist: Whitelist) -> bytes:
    # struct bpf_cgroup_dev_ctx is three words: access << 16 | type, major, minor. They are
    # loaded whole, because narrower loads depend on the byte order.
    code = [
        _instruction(LOAD_WORD, TYPE, source=CONTEXT, offset=0),
        _instruction(MOVE_REGISTER, ACCESS, source=TYPE),
        _instruction(AND, TYPE, value=0xFFFF),
        _instruction(SHIFT_RIGHT, ACCESS, value=16),
        _instruction(LOAD_WORD, MAJOR, source=CONTEXT, offset=4),
        _instruction(LOAD_WORD, MINOR, source=CONTEXT, offset=8),
    ]
    for rule in whitelist.rules:
        mismatches = _mismatches(rule)
        for done, (jump, register, value) in enumerate(mismatches, 1):
            to_next_block = len(mismatches) - done + 2
            code.append(_instruction(jump, register, offset=to_next_block, value=value))
        code.append(_answer(1))
    code.append(_answer(0))
    return b"".join(code)


def _mismatches(rule: Rule) -> list[tuple[int, int, int]]:
    """The tests, any of which says that the rule does not cover the request."""
    tests = []
    if rule.first == rule.last:
        tests.append((JUMP_IF_DIFFERENT, MAJOR, rule.first))
    else:
        if rule.first > 0:
            tests.append((JUMP_IF_BELOW, MAJOR, rule.first))
        if rule.last < LAST_MAJOR:
            tests.append((JUMP_IF_ABOVE, MAJOR, rule.last))
    if rule.minor is not None:
        tests.append((JUMP_IF_DIFFERENT, MINOR, rule.minor))
    tests.append((JUMP_IF_DIFFERENT, TYPE, TYPES[rule.type]))
    if rule.access != ALL:
        tests.append((JUMP_IF_ANY_BIT, ACCESS, ALL & ~rule.access))
    return tests


def _answer(allowed: int) -> bytes:
    return _instruction(MOVE, RESULT, value=allowed) + _instruction(EXIT, 0)


def _instruction(code: int, target: int, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    # The two registers are C bit fields, whose order follows the byte order.
    registers = source << 4 | target if sys.byteorder == "little" else target << 4 | source
    return struct.pack("=BBhi", code, registers, offset, value)
