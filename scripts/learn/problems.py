"""The problems to learn: chains of three cheap elementwise operators. torch makes three passes where one would do."""

import itertools
import random
from typing import NamedTuple

from kernelbench_env.problem import Problem

# In torch, and in C++. Whole constants keep the arithmetic in float, with no suffix for a small model to forget.
_OPERATORS = {
    "add": ("x + {c}", "x + {c}"),
    "sub": ("x - {c}", "x - {c}"),
    "mul": ("x * {c}", "x * {c}"),
    "div": ("x / {c}", "x / {c}"),
    "neg": ("torch.neg(x)", "-x"),
    "abs": ("torch.abs(x)", "fabsf(x)"),
    "relu": ("torch.relu(x)", "fmaxf(x, 0)"),
    "square": ("torch.square(x)", "x * x"),
    "floor": ("x.clamp_min(-{c})", "fmaxf(x, -{c})"),
    "ceiling": ("x.clamp_max({c})", "fminf(x, {c})"),
    "clip": ("F.hardtanh(x, -{c}, {c})", "fminf(fmaxf(x, -{c}), {c})"),
    "leaky": ("F.leaky_relu(x, 0.{c})", "fmaxf(x, x * 0.{c}f)"),
    "softsign": ("F.softsign(x)", "x / (1 + fabsf(x))"),
    "hardsigmoid": ("F.hardsigmoid(x)", "fminf(fmaxf(x + 3, 0), 6) / 6"),
}
_CHAINS_PER_SET = 3
_SOURCE = """import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def forward(self, x):
        x = {}
        x = {}
        return {}


def get_inputs():
    return [8 * torch.randn(1024, 1024)]


def get_init_inputs():
    return []
"""


class Chain(NamedTuple):
    name: str
    in_torch: list[str]
    in_cpp: list[str]

    @property
    def problem(self) -> Problem:
        return Problem(id=f"{self.name}.py", name=self.name, source=_SOURCE.format(*self.in_torch))


def split(held_out: int) -> tuple[list[Chain], list[Chain]]:
    """Those to train on, and those held out. No three operators are on both sides, in any order."""
    draw = random.Random(0)
    sets = list(itertools.combinations(_OPERATORS, 3))
    draw.shuffle(sets)

    def chains(names: tuple[str, ...], count: int) -> list[Chain]:
        return [_chain(order, draw) for order in draw.sample(list(itertools.permutations(names)), count)]

    held = [chain for names in sets[:held_out] for chain in chains(names, 1)]
    training = [chain for names in sets[held_out:] for chain in chains(names, _CHAINS_PER_SET)]
    draw.shuffle(training)
    return training, held


def _chain(names: tuple[str, ...], draw: random.Random) -> Chain:
    constants = [draw.randint(2, 7) for _ in names]
    sides = ([_OPERATORS[name][side].format(c=c) for name, c in zip(names, constants, strict=True)] for side in (0, 1))
    return Chain("_".join(names), *sides)
