"""The assembled filter, interpreted here so that both architectures are checked on either."""

import struct

import pytest

from kernelbench_env.confinement import seccomp
from kernelbench_env.confinement.syscalls import ARCHITECTURES, NUMBERS

ALLOWED, DENIED = 0x7FFF0000, 0x00050001
RULES = {
    "chmod": seccomp.DENY,
    "socket": seccomp.when(0, [1], seccomp.when(1, [1, 5], seccomp.ALLOW, seccomp.DENY, mask=0xF), seccomp.DENY),
}


def decide(machine, architecture, number, *arguments):
    program = list(struct.iter_unpack("HBBI", seccomp.assemble(RULES, machine)))
    data = struct.pack(f"IIQ{len(arguments)}Q", number, architecture, 0, *arguments)
    position = register = 0
    while True:
        code, if_true, if_false, value = program[position]
        position += 1
        match code:
            case 0x06:
                return value
            case 0x20:
                (register,) = struct.unpack_from("I", data, value)
            case 0x54:
                register &= value
            case 0x15:
                position += if_true if register == value else if_false
            case 0x35:
                position += if_true if register >= value else if_false


@pytest.mark.parametrize("machine", ARCHITECTURES)
@pytest.mark.parametrize(
    ("arguments", "expected"), [((1, 1), ALLOWED), ((1, 0x80005), ALLOWED), ((1, 2), DENIED), ((2, 1), DENIED)]
)
def test_nested_conditions(machine, arguments, expected):
    column, architecture = ARCHITECTURES[machine]
    assert decide(machine, architecture, NUMBERS["socket"][column], *arguments) == expected


def test_other_calling_conventions_are_denied():
    x86_64, i386, x32_bit = ARCHITECTURES["x86_64"][1], 0x40000003, 0x40000000
    assert decide("x86_64", x86_64, 0) == ALLOWED
    assert decide("x86_64", i386, 0) == DENIED
    assert decide("x86_64", x86_64, x32_bit) == DENIED


def test_an_unknown_machine_gets_no_filter():
    with pytest.raises(OSError, match="riscv64"):
        seccomp.assemble(RULES, "riscv64")
