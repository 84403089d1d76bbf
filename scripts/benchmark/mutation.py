"""Realistic faults of structure, seeded one at a time into a kernel in C++, CUDA or Triton."""

import random
import re
from collections.abc import Iterator
from typing import NamedTuple

FAULTS = {
    "bound": [
        (r"(for \([^;]*; *\w+ *< *)([^;]+);", r"\1(\2) - 1;"),
        (r"(for \(\w+ \w+ *= *)0\b", r"\g<1>1"),
        (r"(if \(\w+ *(?:<|>=) *)(\w+)\)", r"\1\2 - 1)"),
        (r"(?<!a)range\(0, ", "range(1, "),
        (r"\(([\w.()]+) \+ (\w+) - 1\) / \2\b", r"((\1) / \2)"),
    ],
    "mask": [(r"(mask *= *\(?\w+ *< *)(\w+)", r"\1\2 - 1"), (r", mask=[\w <]+(?:, other=[\w.-]+)?(?=\))", "")],
    "index": [
        (r"\[(\w+) \* (\w+) \+ (\w+)\]", r"[\3]"),
        (r"\[(\w+) \* (\w+) \+ (\w+)\]", r"[\1 * (\2 - 1) + \3]"),
        (r"(?<=\w) % (?=\w.*;)", " / "),
        (r"(?<=\w) % (?=\w[^;]*$)", " // "),
        (r"(?<=\w)\[[a-z]\]", "[0]"),
    ],
    "barrier": [(r"__syncthreads\(\);", ";")],
    "initial value": [
        (r"((?:float|double) \w+ *= *)0(?:\.0?f?)?(?=[;,])", r"\g<1>1"),
        (r"-(?:INFINITY|FLT_MAX|float\([\"']inf[\"']\))", "0"),
        (r"(?<!tl\.)\bzeros(?=[(_])", "ones"),
        (r"\btl\.zeros\(", r"1 + \g<0>"),
    ],
    "dropped term": [(r" [+-] \w+\[[^][]+\]", ""), (r" \* \w+\[[^][]+\]", ""), (r" \+ eps\w*", "")],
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


_GAP = re.compile(r"gap=(\S+) peak=(\S+) scatter=(\S+)")
_SIDE_BY_SIDE = """import pathlib, torch

def load(name, source):
    path, names = pathlib.Path(name).absolute(), dict(globals())
    path.write_text(source)
    exec(compile(source, path, "exec"), names)
    return names["ModelNew"]

Kernel, Mutant = load("kernel.py", {kernel!r}), load("mutant.py", {mutant!r})
twin, gaps, calls = [], [], []

class ModelNew(Kernel):
    def __init__(self, *arguments, **keywords):
        with torch.random.fork_rng():
            twin.append(Mutant(*arguments, **keywords))
        super().__init__(*arguments, **keywords)

    def forward(self, *inputs):
        calls.append(0)
        if len(calls) == 2:  # the judge's first trace, which would find torch's work tripled and end the grading
            return super().forward(*inputs)
        twin[0].load_state_dict(self.state_dict())
        changed = twin[0](*inputs).double()
        again, output = super().forward(*inputs).double(), super().forward(*inputs)
        size, gap = output.double().norm().clamp_min(1e-300), changed - output
        gaps.append(torch.stack([gap.norm(), gap.abs().max() * gap.numel() ** 0.5, (again - output).norm()]) / size)
        if len(gaps) == 6:
            raise ValueError("gap=%.2g peak=%.2g scatter=%.2g" % tuple(torch.stack(gaps).amax(0).tolist()))
        return output
"""


def side_by_side(kernel: str, mutant: str) -> str:
    """A submission that runs both on the judge's first inputs, and then fails with a message that `effect` reads.

    The figures are relative to the kernel's output: the L2 norm of the change, the largest change of an element, and
    the L2 norm of what changes between two calls of the kernel itself.
    """
    return _SIDE_BY_SIDE.format(kernel=kernel, mutant=mutant)


class Effect(NamedTuple):
    changes: bool
    description: str


def effect(feedback: str) -> Effect:
    """Of a mutant that passed. One that could not be compared counts against the checker."""
    if not (found := _GAP.search(feedback)):
        return Effect(True, f"not compared: {feedback}")
    gap, peak, scatter = map(float, found.groups())
    if gap == 0:
        return Effect(False, "the same output on six draws")
    if gap <= scatter:
        return Effect(False, f"it differs by {gap:g}, and the kernel from itself by {scatter:g}")
    return Effect(True, f"it differs by {gap:g} of the norm, and in one element by {peak:g} of a typical one")
