"""Which extreme inputs a problem's reductions and recurrences can be checked on, without failing an honest kernel."""

import itertools
import math
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernelbench_env.harness.buffers import tensors_in
from kernelbench_env.harness.messages import Step
from kernelbench_env.harness.modes import Mode, name_of
from kernelbench_env.judge.reference import Case, Reference
from kernelbench_env.protocols import FAINT, LOUD, LOWERED, RAISED, SORTED, SPIKED, SUNKEN, TAILED

# Operators that sum, those that pick an extreme, and those that take very large or small values as well as any others.
_SUMS = re.compile(r"sum|mean|cumsum|\w*(var|std)\w*|\w*norm\w*|(mse|smooth_l1|huber)_loss|\w*avg_pool\w*")
_EXTREMES = re.compile(r"(a|arg|cum)?(max|min)|\w*max_pool\w*|topk|sort|kthvalue")
_RANKS = ("topk", "sort", "kthvalue")
_TAME = re.compile(
    r"add|r?sub|mul|div|neg|abs|pow|r?sqrt|reciprocal|clamp\w*|a?(max|min)\w*|where|[gl][te]|eq|ne|leaky_relu|hard\w+"
)
_NORMS = re.compile(r"\w*(batch|layer|group|rms)_norm\w*")
_SOFTMAXES = re.compile(r"aten::(\w*softmax|log(cum)?sumexp|cross_entropy_loss)")
_AROUND_SOFTMAX = re.compile(rf"{_TAME.pattern}|{_EXTREMES.pattern}|masked_fill|nll_loss\w*")
_PRODUCTS = re.compile(r"\w*mm|\w*mv|convolution|scaled_dot_product\w*")
_MOST_SUMMED = {FAINT: 0.25, TAILED: 200.0}  # eight times their scale, and nearly the most that fp16 can square
_EXPONENTIATES = re.compile(r"\w*softmax|log(cum)?sumexp|scaled_dot_product\w*(?<!backward)")
_SCANS = re.compile(r"cumprod|logcumsumexp|\w*(rnn|lstm|gru)\w*")
LONG_LOOP = 32  # calls of one operator at one size
# The largest logit that loud inputs aim for. An exponential overflows from 89. A higher gain would overflow fp16.
LOUDEST, LEAST_LOUD, MOST_GAIN = 160.0, 100.0, 512.0


def fitting(steps: Sequence[Step]) -> tuple[str, ...]:
    chosen, names = _for_reductions(steps), {step.name for step in steps}
    called = names | {step.called_as.removeprefix("aten::") for step in steps}
    has_softmax = SUNKEN not in chosen and any(map(_EXPONENTIATES.fullmatch, called))
    loops = any(step.elementwise and step.calls >= LONG_LOOP for step in steps) and "conv" not in " ".join(names)
    recurs = loops or any(map(_SCANS.fullmatch, called)) or {"cumsum", "exp"} <= names
    return chosen + (LOUD,) * has_softmax + (RAISED, LOWERED) * recurs


def suits(reference: Reference, distribution: str, usable_case: Callable[[str], Case | None]) -> bool:
    if distribution == LOUD and not _find_gain(reference):
        return False
    return (case := usable_case(distribution)) is not None and is_fair(reference, case)


def _find_gain(reference: Reference) -> bool:
    """There is none where the logits are bounded, as after a norm, and a kernel may then skip the maximum."""

    def loudest(gain: float) -> float:
        reference.gain = gain
        with _Logits() as logits:
            reference.model(*reference.draw(LOUD, secrets.randbits(62)))
        return logits.largest

    if not 0 < (plain := loudest(1.0)) < LEAST_LOUD:
        return False
    if LEAST_LOUD <= (louder := loudest(gain := min(LOUDEST / plain, MOST_GAIN))) <= 2 * LOUDEST:
        return True
    power = math.log(louder / plain, gain) if plain < louder < math.inf else 0.0
    gain = (LOUDEST / plain) ** (1 / max(power, 0.5))
    return power > 0.5 and gain <= MOST_GAIN and loudest(gain) >= LEAST_LOUD


def _for_reductions(steps: Sequence[Step]) -> tuple[str, ...]:
    """Beside an exponential or a product, most would fail kernels that are right on all that a model meets."""
    names = {step.name for step in steps if step.elementwise and not step.products}
    sums, extremes, tame = ({name for name in names if kind.fullmatch(name)} for kind in (_SUMS, _EXTREMES, _TAME))
    takes_extremes = names <= (plain := sums | extremes | tame)
    if products := [step.name for step in steps if step.products for _ in range(step.calls)]:
        has_tail = takes_extremes and bool(sums) and len(products) == 1 and "conv" in products[0]
        return (FAINT,) * any(map(_NORMS.fullmatch, names)) + (TAILED,) * has_tail
    if not takes_extremes:
        # An exponential that came before the norm could cancel on faint inputs, and the norm would magnify that.
        first = itertools.takewhile(plain.__contains__, (step.name for step in steps if step.elementwise))
        return (FAINT,) * any(map(_NORMS.fullmatch, first)) + (SUNKEN,) * _is_softmax(steps)
    return ((SPIKED, FAINT) if sums else (FAINT,) if extremes else ()) + (SORTED,) * bool(names.intersection(_RANKS))


def _is_softmax(steps: Sequence[Step]) -> bool:
    """Or its like. A kernel that skips the maximum saves a pass, and would be paid more than one that is stable."""
    working = [step for step in steps if step.elementwise]
    others = [step.name for step in working if not _SOFTMAXES.fullmatch(step.called_as)]
    return len(others) < len(working) and all(map(_AROUND_SOFTMAX.fullmatch, others))


def is_fair(reference: Reference, case: Case) -> bool:
    """Faint inputs that get an offset before they are summed vary too little for a variance taken in one pass.

    A large tail must not take the squares in a variance out of fp16's range.
    """
    if case.distribution not in _MOST_SUMMED:
        return True
    with reference.rewound(case) as values, _Summands() as summands:
        reference.model(*values)
    return summands.largest <= _MOST_SUMMED[case.distribution]


def with_products_in_half(reference: Reference, values: list[Any]) -> Any:
    """A kernel may take a product in fp16. On faint inputs it is mostly bias, so a norm magnifies that rounding."""
    with _InHalf():
        return reference.model(*values)


class _Watching(Mode):
    after_product = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        self.after_product |= bool(_PRODUCTS.fullmatch(name))
        return func(*self.arguments(name, args), **kwargs or {})

    def arguments(self, name: str, given: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError


class _Summands(_Watching):
    """Up to the first norm after a product, from which on the values are as large as ever."""

    largest, normalised = 0.0, False

    def arguments(self, name: str, given: Sequence[Any]) -> Sequence[Any]:
        for summed in tensors_in(given[:1]) if _SUMS.fullmatch(name) and not self.normalised else ():
            if summed.is_floating_point() and summed.numel():
                self.largest = max(self.largest, -float(summed.min()), float(summed.max()))
        self.normalised |= self.after_product and bool(_NORMS.fullmatch(name))
        return given


class _Logits(_Watching):
    largest = 0.0

    def arguments(self, name: str, given: Sequence[Any]) -> Sequence[Any]:
        if _EXPONENTIATES.fullmatch(name) and (logits := given[0]).numel():
            if name.startswith("scaled_dot_product"):  # those of its first head
                query, key = (each[(0,) * (each.dim() - 2)][:1024].float() for each in given[:2])
                logits = query @ key.T / math.sqrt(query.shape[-1])
            self.largest = max(self.largest, float(logits.max()))
        return given


class _InHalf(_Watching):
    """Rounds a product's operands and bias, and whatever is summed after it."""

    def arguments(self, name: str, given: Sequence[Any]) -> Sequence[Any]:
        count = len(given) if _PRODUCTS.fullmatch(name) else int(self.after_product and bool(_SUMS.fullmatch(name)))
        rounded = tree_map_only(torch.Tensor, lambda x: x.half().to(x) if x.is_floating_point() else x, given[:count])
        return [*rounded, *given[count:]]
