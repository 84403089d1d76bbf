"""A problem with workloads while it is being written. Every choice takes as many random numbers for either device."""

import re
import textwrap
from collections.abc import Callable, Sequence

from kernelbench_env.problems.generator.draft import ROUND, Dice
from kernelbench_env.problems.writing import function, indented, workloads_function

BF16 = "dtype=torch.bfloat16"

# The elements of the largest tensor, and the arithmetic, of the largest workload: a few milliseconds on either device.
_CPU_BUDGET, _GPU_BUDGET = (1 << 18, 5 * 10**7), (48 << 20, 8 * 10**11)
_MOST_TOKENS = 32768
_FEWEST_WORKLOADS, _MOST_WORKLOADS = 4, 8
_AWKWARD_PERCENT = 35
_SIZES = (1, *ROUND)


class Sheet(Dice):
    def __init__(self, seed: int, gpu: bool) -> None:
        super().__init__(seed)
        self.gpu = gpu
        self._elements, self._flops = _GPU_BUDGET if gpu else _CPU_BUDGET
        self._sizes: dict[str, int] = {}
        self._workloads: dict[str, list[int]] = {}
        self._helpers: dict[str, None] = {}
        self._layers: list[str] = []
        self._inputs: dict[str, str] = {}
        self._preparation: list[str] = []
        self._lines: list[str] = []
        self._words: list[str] = []
        self._sentences: list[str] = []

    def __getitem__(self, name: str) -> int:
        return self._sizes[name]

    def size(self, name: str, cpu: Sequence[int], gpu: Sequence[int]) -> int:
        """One that is the same in every workload. The model may read it, as `self.NAME` in `forward`."""
        return self.constant(name, self.choice(gpu if self.gpu else cpu))

    def constant(self, name: str, value: int) -> int:
        return self._sizes.setdefault(name, value)

    def fitting(self, elements: int, flops: int = 1) -> int:
        """How many fit the budget, of something that takes this much."""
        return min(self._elements // elements, self._flops // flops, _MOST_TOKENS)

    def workloads(self, name: str, most: int, least: int = 1) -> None:
        """Values that span the range, largest first. At least one is odd and not small."""
        sizes = [size for size in _SIZES if size >= least]
        sizes = sizes[: max(_MOST_WORKLOADS, sum(size <= most for size in sizes))]
        count = self.between(_FEWEST_WORKLOADS, _MOST_WORKLOADS)
        odd, values = self.between(count // 2, count - 1), []
        for n in range(count):
            band = sizes[n * len(sizes) // count : (n + 1) * len(sizes) // count]
            size = self.choice(band[:1] if n == 0 else band[-2:] if n == count - 1 else band)
            values.append(self._roughened(size, n == odd))
        self._workloads[name] = values[::-1]

    def beside(self, name: str, least: int, most: Callable[[int], int]) -> None:
        """A second size of each workload, whose limit depends on the first."""
        firsts = next(iter(self._workloads.values()))
        ranges = [[size for size in _SIZES if least <= size <= max(least, most(first))] for first in firsts]
        self._workloads[name] = [self._roughened(self.choice(sizes)) for sizes in ranges]

    def helper(self, code: str) -> None:
        self._helpers[code] = None

    def layer(self, name: str, made: str) -> str:
        self._layers.append(f"self.{name} = {made}")
        return f"self.{name}"

    def buffer(self, name: str, made: str, *before: str) -> str:
        self._layers += [*before, f'self.register_buffer("{name}", {made})']
        return f"self.{name}"

    def prepare(self, line: str) -> None:
        """A line of `get_inputs` that comes before the inputs."""
        self._preparation.append(line)

    def input(self, name: str, draw: str) -> str:
        self._inputs[name] = draw
        return name

    def normal(self, name: str, shape: str) -> str:
        return self.input(name, f"torch.randn({shape}, {BF16})")

    def write(self, *lines: str) -> None:
        self._lines += lines

    def say(self, word: str, sentence: str = "") -> None:
        """Adds to its name and to its docstring."""
        self._words += [word] * bool(word)
        self._sentences += [sentence] * bool(sentence)

    def name(self) -> str:
        return "_".join(self._words)

    def source(self) -> str:
        summary = textwrap.wrap(" ".join(self._sentences), 100)
        body = [f'"""{summary[0]}"""', ""] if len(summary) == 1 else [f'"""{summary[0]}', *summary[1:], '"""', ""]
        kept = [name for name in self._sizes if _mentions(self._lines, f"self.{name}")]
        made = [*(f"self.{name} = {name}" for name in kept), *self._layers]
        arguments = [name for name in self._sizes if _mentions(made, name)]
        if made:
            body += [f"def __init__({', '.join(['self', *arguments])}):", *indented(["super().__init__()", *made]), ""]
        body += [f"def forward(self, {', '.join(self._inputs)}):", *indented(self._lines)]
        model = "\n\n\n".join([*self._helpers, "\n".join(["class Model(nn.Module):", *indented(body)])])
        draws = [*self._preparation, *(f"{name} = {draw}" for name, draw in self._inputs.items())]
        stated = {name: values[0] for name, values in self._workloads.items()}
        stated |= {name: value for name, value in self._sizes.items() if name in arguments or _mentions(draws, name)}
        rows = [list(map(str, row)) for row in zip(*self._workloads.values(), strict=True)]
        parts = (
            "import torch\nimport torch.nn as nn" + "\nimport torch.nn.functional as F" * ("F." in model),
            model,
            "\n".join(f"{name} = {value}" for name, value in stated.items()),
            function("get_inputs()", [*draws, f"return [{', '.join(self._inputs)}]"]),
            function("get_init_inputs()", [f"return [{', '.join(arguments)}]"]),
            workloads_function(list(self._workloads), rows),
        )
        return "\n\n\n".join(parts) + "\n"

    def _roughened(self, size: int, always: bool = False) -> int:
        awkward, nearby = self.chance(_AWKWARD_PERCENT), size + self.between(-(size // 10), size // 10)
        return nearby | 1 if (awkward or always) and size >= 4 else size


def _mentions(lines: Sequence[str], name: str) -> bool:
    return any(re.search(rf"\b{re.escape(name)}\b", line) for line in lines)
