"""Realistic faults, seeded one at a time into a kernel in C++, CUDA or Triton."""

import random
import re
from collections.abc import Iterator
from typing import NamedTuple

FAULTS = {
    "bound": [
        (r"(for \([^;]*; *\w+ *< *)([^;]+);", r"\1(\2) - 1;"),
        (r"(for \(\w+ \w+ *= *)0\b", r"\g<1>1"),
        (r"(if \(\w+ *(?:<|>=) *)(\w+)\)", r"\1\2 - 1)"),
        (r"range\(0, ", "range(1, "),
        (r"\(([\w.()]+) \+ (\w+) - 1\) / \2\b", r"((\1) / \2)"),
    ],
    "mask": [(r"(mask *= *\(?\w+ *< *)(\w+)", r"\1\2 - 1"), (r", mask=[\w <]+(?=[,)])", "")],
    "index": [
        (r"\[(\w+) \* (\w+) \+ (\w+)\]", r"[\3]"),
        (r"\[(\w+) \* (\w+) \+ (\w+)\]", r"[\1 * (\2 - 1) + \3]"),
        (r"(?<=\w) % (?=\w)", " / "),
        (r"(?<=\w)\[[a-z]\]", "[0]"),
    ],
    "barrier": [(r"__syncthreads\(\);", ";")],
    "initial value": [
        (r"((?:float|double) \w+ *= *)0(?:\.0?f?)?(?=[;,])", r"\g<1>1"),
        (r"-(?:INFINITY|FLT_MAX|float\([\"']inf[\"']\))", "0"),
        (r"\bzeros(?=[(_])", "ones"),
    ],
    "dropped term": [(r" [+-] \w+\[[^][]+\]", ""), (r" \* \w+\[[^][]+\]", ""), (r" \+ eps\w*", "")],
    "narrow accumulator": [
        (r"\b(\w+) \+= ([^;\n]*\[[^;\n]*);", r"\1 = float(c10::Half(\1 + (\2)));"),
        (r"tl\.float32", "tl.float16"),
    ],
    "approximation": [
        (r"\b(?:std::|__)?(exp|tanh|erf|r?sqrt|log)f?\((?=[^()]*\))", r"1.002f * \g<0>"),
        (r"\btl\.(exp|sigmoid|r?sqrt|log)\(", r"1.002 * \g<0>"),
        (r"\b(\d\.\d\d)\d{3,}", r"\1"),
    ],
}


class Mutant(NamedTuple):
    fault: str
    line: str
    code: str


def mutants(code: str) -> Iterator[Mutant]:
    """Comments are left alone. Whether a mutant compiles, and changes the result, is for the caller to find."""
    lines = code.splitlines(keepends=True)
    for number, line in enumerate(lines):
        live = re.split(r"//|(?<!\S)# ", line)[0]
        for fault, rules in FAULTS.items():
            for match, replacement in ((m, new) for old, new in rules for m in re.finditer(old, live)):
                changed = line[: match.start()] + match.expand(replacement) + line[match.end() :]
                mutated = "".join([*lines[:number], changed, *lines[number + 1 :]])
                yield Mutant(fault, f"{number + 1}: {changed.strip()}", mutated)


def sampled(code: str, most: int) -> list[Mutant]:
    """The same ones whatever other kernels are measured."""
    found = list(mutants(code))
    return random.Random(code).sample(found, min(len(found), most))
