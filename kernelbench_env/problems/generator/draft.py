"""A problem while it is being written: its random choices, its sizes and its text."""

import math
import random
import textwrap
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from kernelbench_env.problems.writing import indented

T = TypeVar("T")

Span = tuple[int, int]


class _Budget(NamedTuple):
    elements: int
    """The largest tensor has up to twice as many, and fewer only where the arithmetic runs out first."""
    flops: int


# A few milliseconds on one core. On a GPU, one pass over 400 MB takes over 0.1 ms even at an H100's 3.35 TB/s.
_CPU_BUDGET = _Budget(1 << 20, 5 * 10**8)
_GPU_BUDGET = _Budget(128 << 20, 4 * 10**11)
ROUND = sorted(factor << shift for shift in range(24) for factor in (2, 3))
_AWKWARD_PERCENT = 35


class Size(NamedTuple):
    name: str
    value: int


BATCH = Size("batch_size", 1)
"""Its value is settled last, to fill the budget. Until then every count is for one sample."""


class Dice:
    def __init__(self, seed: int) -> None:
        # Only `random()` is promised to give the same numbers in every version of Python.
        self._random = random.Random(seed).random

    def between(self, low: int, high: int) -> int:
        return low + int(self._random() * (high - low + 1))

    def choice(self, options: Sequence[T]) -> T:
        return options[self.between(0, len(options) - 1)]

    def chance(self, percent: int) -> bool:
        return self.between(0, 99) < percent


class Draft(Dice):
    def __init__(self, seed: int, gpu: bool) -> None:
        super().__init__(seed)
        self._gpu = gpu
        self.shape: list[Size] = []
        """Of `x` as it stands, without the batch."""
        self.is_grid = False
        """Channels come first, and then positions. Otherwise features come last."""
        self.signed, self.bounded, self.curved = True, False, False
        """Whether `x` takes both signs, has a ceiling, and comes straight from something that is not linear."""
        self.title: tuple[str, str] | None = None
        """A name and a description, in place of the list of steps."""
        self._steps: list[tuple[str, str]] = []
        self._names: set[str] = set()
        self._sizes: list[Size] = []
        self._arguments: list[Size] = []
        self._inputs: dict[str, str] = {}
        self._given: set[Size] = set()
        self._layers: list[str] = []
        self._lines: list[str] = []
        self._peak = self._flops = 1

    def size(self, name: str, cpu: Span, gpu: Span) -> Size:
        """It takes as many random numbers for either device, so that all later choices agree."""
        low, high = gpu if self._gpu else cpu
        return self.constant(name, self._roughened(self.choice([size for size in ROUND if low <= size <= high])))

    def constant(self, name: str, value: int) -> Size:
        self._sizes.append(size := Size(self.unique(name), value))
        return size

    def unique(self, name: str) -> str:
        free, count = name, 1
        while free in self._names:
            free = f"{name}{(count := count + 1)}"
        self._names.add(free)
        return free

    @property
    def features(self) -> Size:
        return self.shape[0 if self.is_grid else -1]

    @property
    def feature_dim(self) -> int:
        return 1 if self.is_grid else -1

    def input(self, name: str, shape: Sequence[Size], draw: str = "torch.randn({})", *others: Size) -> str:
        """One more argument of `forward`. `draw` is given the shape, and then the other sizes."""
        name = self.unique(name)
        self._given.update((*shape, *others))
        self._inputs[name] = draw.format(", ".join(size.name for size in shape), *(size.name for size in others))
        if BATCH in shape:
            self.cost(shape)
        return name

    def layer(self, name: str, made: str, *sizes: Size) -> str:
        """An attribute of the model. `made` is given the sizes, which become the constructor's arguments."""
        name = f"self.{self.unique(name)}"
        self._arguments += [size for size in dict.fromkeys(sizes) if size not in self._arguments]
        self._layers.append(f"{name} = {made.format(*(size.name for size in sizes))}")
        return name

    def cost(self, shape: Sequence[Size], terms: int = 1) -> None:
        """Counts a tensor in which each element is a sum of so many products."""
        elements = math.prod(size.value for size in shape)
        self._peak, self._flops = max(self._peak, elements), self._flops + 2 * terms * elements

    def write(self, *lines: str) -> None:
        self._lines += lines

    def step(self, name: str, phrase: str, value: str, shape: Sequence[Size] | None = None, terms: int = 1) -> None:
        """Gives `x` a new value."""
        self._steps.append((name, phrase))
        self.write(f"x = {value}")
        self.shape = self.shape if shape is None else list(shape)
        self.cost(self.shape, terms)

    def leaves(self, *, signed: bool = True, bounded: bool = False, curved: bool = False) -> None:
        self.signed, self.bounded, self.curved = signed, bounded, curved

    def name(self) -> str:
        return self.title[0] if self.title else "_".join(name for name, _ in self._steps)

    def source(self) -> str:
        phrases = [phrase for _, phrase in self._steps]
        for place in range(len(phrases) - 1, 0, -1):
            if phrases[place - 1].startswith("applies "):
                phrases[place] = phrases[place].removeprefix("applies ")
        listed = f"{', '.join(phrases[:-1])}, and then {phrases[-1]}" if phrases[1:] else phrases[0]
        summary = textwrap.wrap(self.title[1] if self.title else f"{listed[0].upper()}{listed[1:]}.", 100)
        docstring = [f'"""{summary[0]}"""'] if len(summary) == 1 else [f'"""{summary[0]}', *summary[1:], '"""']
        arguments = [size.name for size in self._arguments]
        body = [*docstring, ""]
        if self._layers:
            made = ["super().__init__()", *self._layers]
            body += [f"def __init__({', '.join(['self', *arguments])}):", *indented(made), ""]
        forward = [*self._lines[:-1], self._lines[-1].replace("x = ", "return ", 1)]
        body += [f"def forward(self, {', '.join(self._inputs)}):", *indented(forward)]
        model = "\n".join(["class Model(nn.Module):", *indented(body)])
        used = [size for size in self._sizes if size in self._given or size in self._arguments]
        draws = [*(f"{name} = {draw}" for name, draw in self._inputs.items()), f"return [{', '.join(self._inputs)}]"]
        parts = (
            "import torch\nimport torch.nn as nn" + "\nimport torch.nn.functional as F" * ("F." in model),
            model,
            "\n".join(f"{name} = {value}" for name, value in (BATCH._replace(value=self._batch()), *used)),
            "\n".join(["def get_inputs():", *indented(draws)]),
            f"def get_init_inputs():\n    return [{', '.join(arguments)}]",
        )
        return "\n\n\n".join(parts) + "\n"

    def _batch(self) -> int:
        budget = _GPU_BUDGET if self._gpu else _CPU_BUDGET
        least = 1 + min(budget.elements // self._peak, budget.flops // self._flops)
        batch = self.between(least, least * 3 // 2)
        step = 1 if self.chance(_AWKWARD_PERCENT) else 64 if batch > 2048 else 8 if batch > 64 else 2
        return max(2, batch + -batch % step)

    def _roughened(self, size: int) -> int:
        """Often a size that no tile divides, so that kernels must handle their edges."""
        awkward, reach = self.chance(_AWKWARD_PERCENT), max(1, size // 10)
        nearby = size + self.between(-reach, reach)
        return nearby + (nearby % 4 == 0) if awkward else size
