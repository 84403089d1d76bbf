"""Assembles and installs a seccomp filter. A rule is a run of instructions that always returns."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterable

from .linux import prctl
from .syscalls import ARCHITECTURES, NUMBERS

Rule = list[bytes]

_LOAD, _AND, _JUMP_EQUAL, _JUMP_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_X32_CALLS = 0x40000000
_SET_SECCOMP, _MODE_FILTER = 22, 2


def _instruction(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_true, if_false, value & 0xFFFFFFFF)


def fail(code: int) -> Rule:
    return [_instruction(_RETURN, 0x00050000 | code)]


ALLOW = [_instruction(_RETURN, 0x7FFF0000)]
DENY = fail(errno.EPERM)
IGNORE = fail(0)
"""Reports success without doing anything."""


def when(argument: int, values: Iterable[int], then: Rule, otherwise: Rule, mask: int = -1) -> Rule:
    """Branch on an argument's low 32 bits, which is all that the kernel reads of an int."""
    choices = list(values)
    rule = [_instruction(_LOAD, _ARGUMENTS_OFFSET + 8 * argument), _instruction(_AND, mask)]
    for index, value in enumerate(choices, start=1):
        rule.append(_instruction(_JUMP_EQUAL, value, if_true=len(choices) - index + len(otherwise)))
    return rule + otherwise + then


def assemble(rules: dict[str, Rule], machine: str) -> bytes:
    if machine not in ARCHITECTURES:
        raise OSError(errno.ENOSYS, f"no system call table for {machine}")
    column, architecture = ARCHITECTURES[machine]
    # The 32-bit and x32 interfaces number their calls differently, and would slip past every rule.
    program = [_instruction(_LOAD, _ARCHITECTURE_OFFSET), _instruction(_JUMP_EQUAL, architecture, if_true=1), *DENY]
    program += [_instruction(_LOAD, _NUMBER_OFFSET), _instruction(_JUMP_AT_LEAST, _X32_CALLS, if_false=1), *DENY]
    for name, rule in rules.items():
        if (number := NUMBERS[name][column]) is not None:
            program += [_instruction(_JUMP_EQUAL, number, if_false=len(rule)), *rule]
    return b"".join(program + ALLOW)


def install(rules: dict[str, Rule]) -> None:
    program = assemble(rules, os.uname().machine)
    buffer = ctypes.create_string_buffer(program)
    prctl(_SET_SECCOMP, _MODE_FILTER, struct.pack("HP", len(program) // 8, ctypes.addressof(buffer)))
