"""Assembles cgroup v2 device programs. It makes no system call.

Each rule becomes one block that falls through to the next, and the last block denies. Jumps
never leave a block, so their 16-bit offsets hold for any number of rules.

`cgdev check` knows a program by its instructions, and jobs outlive an upgrade. So a change to
what is assembled here needs a new program name, and the old assembly kept for the old name.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Iterable

from cgdev.model.whitelist import ALL, LAST_MAJOR, READ, WRITE, Rule, Whitelist

LOAD_WORD, LOAD_LONG_VALUE, STORE_WORD, STORE_LONG_VALUE, ADD_TO_LONG = 0x61, 0x18, 0x63, 0x7A, 0xDB
MOVE, MOVE_REGISTER, MOVE_WORD, MOVE_WORD_REGISTER = 0xB7, 0xBF, 0xB4, 0xBC
ADD, AND, SHIFT_RIGHT = 0x07, 0x57, 0x77
JUMP_IF_EQUAL, JUMP_IF_DIFFERENT, JUMP_IF_ANY_BIT = 0x15, 0x55, 0x45
JUMP_IF_ABOVE, JUMP_IF_BELOW = 0x25, 0xA5
JUMP_IF_ABOVE_REGISTER, JUMP_IF_BELOW_REGISTER = 0x2D, 0xAD
CALL, EXIT = 0x85, 0x95
LOOK_UP, UPDATE, CURRENT_UID = 1, 2, 15
MAP_DESCRIPTOR, ONLY_IF_ABSENT = 1, 1

# A call preserves registers 6 and up. Register 1 holds the context at first, and is then spare.
RESULT, FIRST, SECOND, THIRD, FOURTH = range(5)
TYPE, ACCESS, MAJOR, MINOR, STACK = range(6, 11)
TYPES = {"b": 1, "c": 2}
# The map of denials leads from type, major and minor to a count. These are built on the stack.
KEY, COUNT = "=III", "=Q"
KEY_AT, COUNT_AT = -12, -24


def assemble(whitelist: Whitelist, counts: int | None = None, enforce: bool = True) -> bytes:
    """A job's program. `counts` is the descriptor of the map in which it counts its denials."""
    code = [*_request(), *(_allow_if(_mismatches(rule)) for rule in whitelist.rules)]
    if counts is not None:
        code += _count(counts)
    return b"".join([*code, _answer(not enforce)])


def assemble_guard(everyone: Whitelist, users: Iterable[tuple[int, int, Rule | None]]) -> bytes:
    """The guard's program. It allows `everyone`, and each uid range its rule, or all for None."""
    code = [
        *_request(),
        _instruction(CALL, 0, value=CURRENT_UID),
        # Keep the uid alone. The upper half of the result is the gid.
        _instruction(MOVE_WORD_REGISTER, RESULT, source=RESULT),
    ]
    code += [_allow_if(_mismatches(rule)) for rule in everyone.rules]
    for first, last, rule in users:
        tests = _mismatches(rule) if rule else []
        # A jump's own operand is signed, and uids use all 32 bits.
        if first > 0:
            tests += [(MOVE_WORD, FIRST, first), (JUMP_IF_BELOW_REGISTER, RESULT, 0)]
        tests += [(MOVE_WORD, FIRST, last), (JUMP_IF_ABOVE_REGISTER, RESULT, 0)]
        code.append(_allow_if(tests))
    return b"".join([*code, _answer(False)])


def _request() -> list[bytes]:
    # struct bpf_cgroup_dev_ctx is three words: access << 16 | type, major, minor. They are
    # loaded whole, because narrower loads depend on the byte order.
    return [
        _instruction(LOAD_WORD, TYPE, source=FIRST, offset=0),
        _instruction(MOVE_REGISTER, ACCESS, source=TYPE),
        _instruction(AND, TYPE, value=0xFFFF),
        _instruction(SHIFT_RIGHT, ACCESS, value=16),
        _instruction(LOAD_WORD, MAJOR, source=FIRST, offset=4),
        _instruction(LOAD_WORD, MINOR, source=FIRST, offset=8),
    ]


def _mismatches(rule: Rule) -> list[tuple[int, int, int]]:
    """The jump conditions, any one of which means that the rule does not cover the request."""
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


def _allow_if(mismatches: list[tuple[int, int, int]]) -> bytes:
    code = []
    for done, (operation, register, value) in enumerate(mismatches, 1):
        source = FIRST if operation in (JUMP_IF_ABOVE_REGISTER, JUMP_IF_BELOW_REGISTER) else 0
        to_next_block = 0 if operation == MOVE_WORD else len(mismatches) - done + 2
        code.append(_instruction(operation, register, source, to_next_block, value))
    return b"".join([*code, _answer(True)])


def _count(counts: int) -> list[bytes]:
    map_and_key = [
        _instruction(LOAD_LONG_VALUE, FIRST, source=MAP_DESCRIPTOR, value=counts),
        _instruction(0, 0),
        *_address(SECOND, KEY_AT),
    ]
    code = [
        _instruction(STORE_WORD, STACK, source=TYPE, offset=KEY_AT),
        _instruction(STORE_WORD, STACK, source=MAJOR, offset=KEY_AT + 4),
        _instruction(STORE_WORD, STACK, source=MINOR, offset=KEY_AT + 8),
        # Insert a zero and then add to it, so that two CPUs which race lose no count.
        _instruction(STORE_LONG_VALUE, STACK, offset=COUNT_AT),
        *map_and_key,
        *_address(THIRD, COUNT_AT),
        _instruction(MOVE, FOURTH, value=ONLY_IF_ABSENT),
        _instruction(CALL, 0, value=UPDATE),
        *map_and_key,
        _instruction(CALL, 0, value=LOOK_UP),
        _instruction(JUMP_IF_EQUAL, RESULT, offset=2),
        _instruction(MOVE, FIRST, value=1),
        _instruction(ADD_TO_LONG, RESULT, source=FIRST),
    ]
    # Neither mknod nor a test of whether the device file exists is a denied open.
    return [
        _instruction(AND, ACCESS, value=READ | WRITE),
        _instruction(JUMP_IF_EQUAL, ACCESS, offset=len(code)),
        *code,
    ]


def _address(register: int, place: int) -> list[bytes]:
    return [
        _instruction(MOVE_REGISTER, register, source=STACK),
        _instruction(ADD, register, value=place),
    ]


def _answer(allowed: bool) -> bytes:
    return _instruction(MOVE, RESULT, value=allowed) + _instruction(EXIT, 0)


def _instruction(code: int, target: int, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    # The two registers are C bit fields, whose order follows the byte order.
    registers = source << 4 | target if sys.byteorder == "little" else target << 4 | source
    return struct.pack("=BBhI", code, registers, offset, value & 0xFFFFFFFF)
