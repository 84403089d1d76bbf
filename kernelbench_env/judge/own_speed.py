"""How much of a submission's speed is due to its own kernels. Imports no torch.

Each operator that a submission leaves to torch is matched with the reference's, whatever its dtype and layout, and is
charged at least what that took there. One without a match uses up the reference's unmatched operators by its count of
operations, the dearest first. So no operator that a submission names is ever run in the judge.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelbench_env.harness.messages import Profile, Step
from kernelbench_env.harness.vendors import does_vendors_work
from kernelbench_env.judge.decide import SHORTEST_MS, WHOLE_SHARE
from kernelbench_env.judge.jobs import Job
from kernelbench_env.verdict import Attribution, Hotspot

SMALL_OPERATOR = 1 << 16  # elements: statistics or a table, which cannot hide the problem's work
LEFT_SHOWN = 3
# A library's kernel is not this much faster than the baseline's, so one that runs briefly has not done all the work.
MOST_VENDOR_GAIN = 20
# From this mean time, what a serial profile adds to a kernel is less than what the other kind may.
LONG_KERNEL_MS = 0.04
OVERLAPPING = 1.05

# Any other may do in one pass what the reference spells out in more than its count says.
_SINGLE = re.compile(r"add|sub|mul|div|neg|abs|exp|log|sqrt|tanh|sigmoid|clamp_m..|sum|mean|a?max|a?min|\w*pool\w*")
_PRODUCT = re.compile(r"gem[mv]|LtMatmul|Convolution(Forward|BackwardData)$", re.IGNORECASE)
_SETS_EPILOGUE = "cublasLtMatmulDescSetAttribute"  # by which a product can be asked to add a bias and an activation


class Comparison(NamedTuple):
    """One draw of inputs, through both models."""

    reference: Profile
    baseline_ms: float  # the reference's own total, unless the baseline is compiled
    submission: Profile


@dataclass(frozen=True)
class Charge:
    library: tuple[tuple[float, float], ...]  # for each kind of work: its time in the submission, and its price
    share: float
    left: dict[str, float]  # by operator, shares of the reference's time


def suits_serial(profile: Profile, clock_ms: float = math.inf) -> bool:
    """A serial profile misses a graph's kernels, overrates short ones, and exceeds the clock if some overlap."""
    return not profile.has_graphs and LONG_KERNEL_MS * profile.kernels < profile.total_ms < OVERLAPPING * clock_ms


def attribute(
    comparisons: Mapping[int, Comparison], job: Job, dtype_bytes: int, gpu: bool, bytes_per_ms: float = math.inf
) -> tuple[dict[int, Attribution], dict[str, Any]]:
    """Each comparison as evidence, and the verdict's fields that name what took the time."""
    imports = {symbol for extension in job.extensions for symbol in extension.imports}
    # On a GPU, the driver says whose kernels ran, however their functions were found.
    calls = [symbol for symbol in imports if does_vendors_work(symbol) or (symbol == "dlsym" and not gpu)]
    only_products = bool(calls) and all(map(_PRODUCT.search, calls)) and _SETS_EPILOGUE not in imports
    attributions, charges = {}, {}
    for series, (reference, baseline_ms, submission) in comparisons.items():
        found = charge(reference, submission, dtype_bytes, only_products, bool(calls) and not gpu, bytes_per_ms)
        reference_ms, kernel_ms = max(baseline_ms, SHORTEST_MS), max(submission.total_ms, SHORTEST_MS)
        charges[series], attributions[series] = (
            found,
            Attribution(reference_ms=reference_ms, kernel_ms=kernel_ms, library=found.library, share=found.share),
        )
    if not comparisons:
        return {}, {}
    # Of the median call, so that a stall in one is not named as a hotspot.
    usual = sorted(comparisons, key=lambda series: attributions[series].kernel_ms)[(len(comparisons) - 1) // 2]
    left = sorted(charges[usual].left.items(), key=lambda item: -item[1])[:LEFT_SHOWN]
    return attributions, {
        "left_to_torch": tuple(Hotspot(name=name, share=part) for name, part in left if part >= 1 - WHOLE_SHARE),
        "hotspots": comparisons[usual].submission.hotspots,
    }


def charge(
    reference: Profile,
    submission: Profile,
    dtype_bytes: int = 4,
    only_products: bool = False,
    hidden_vendor: bool = False,
    bytes_per_ms: float = math.inf,
) -> Charge:
    """`only_products` says that its direct calls of a vendor's library do nothing else. On the CPU those are hidden."""
    stock = _Stock(reference.steps)
    wanted = [_Item(step, step.calls) for step in submission.steps if step.name]
    stock.match(wanted, lambda step: (step.name, step.size, step.called_as))
    stock.match(wanted, lambda step: (step.name, step.size))
    stock.match([item for item in wanted if not item.step.opaque], lambda step: step.size)
    matched_price = stock.arithmetic_ms

    matched_ms, other_ms, narrowed_ms = 0.0, submission.vendor_ms, 0.0
    for item in wanted:
        step = item.step
        if step.products or step.elementwise:
            unmatched_ms = step.ms * item.left / step.calls
            matched_ms, other_ms = matched_ms + step.ms - unmatched_ms, other_ms + unmatched_ms
            # Where no price fits, halving the dtype must still earn nothing.
            narrowed_ms += unmatched_ms * max(0.0, dtype_bytes / (step.element_bytes or dtype_bytes) - 1)
        stock.pay_by_count(item)
    if submission.vendor_ms or hidden_vendor:
        has_products = any(step.products for step in reference.steps)
        kinds = ["products"] if only_products and has_products else _ARITHMETIC
        most_ms = MOST_VENDOR_GAIN * (submission.vendor_ms or submission.own_ms)
        taken = stock.take("vendor libraries", kinds, math.inf, most_ms=most_ms)
        other_ms += min(submission.own_ms, taken) * hidden_vendor  # its time is part of the submission's own
    elif not submission.own_ms:  # no kernel of its own ran, or it has stopped the driver from saying so
        stock.take("torch", [*_ARITHMETIC, "moved"], math.inf)
    stock.take_idle_biases()

    plumbing = [step for step in submission.steps if not (step.products or step.elementwise)]
    # A graph's steps have no times. Its casts cost at least their bytes, which a cheaper dtype must not pay for.
    untimed_bytes = sum(step.calls * step.moved * (step.element_bytes + 2) for step in plumbing if not step.ms)
    replayed_copies_ms = min(submission.replayed_ms, untimed_bytes / bytes_per_ms)
    # The rest of its time goes to the matched operators and the others as their prices do.
    replayed_ms = submission.replayed_ms - replayed_copies_ms
    replayed_matched_ms = replayed_ms * matched_price / (stock.arithmetic_ms or 1)
    # Apart, so that what is saved on matched operators cannot hide the time of one that is priced too low.
    other_price = max(stock.arithmetic_ms - matched_price, narrowed_ms and other_ms + narrowed_ms)
    arithmetic = (
        (matched_ms + replayed_matched_ms, matched_price),
        (other_ms + replayed_ms - replayed_matched_ms, other_price),
    )
    copies = replayed_copies_ms + sum(step.ms for step in plumbing if step.name), stock.moved_ms
    # Allocations and fills take time, but are not work that a kernel should take over.
    whole_ms = max(sum(step.ms for step in reference.steps if step.name), SHORTEST_MS)
    return Charge(
        library=tuple(kind for kind in (*arithmetic, copies) if kind[1]),
        share=max(0.0, 1 - (sum(map(max, arithmetic)) + stock.moved_ms) / whole_ms),
        left={name: ms / whole_ms for name, ms in stock.by_name.items()},
    )


_ARITHMETIC = ("elementwise", "products")


@dataclass
class _Item:
    step: Step
    left: float  # calls that are not yet matched
    fused: float = 0.0  # elementwise operations that its matches did not cover


class _Stock:
    """The reference's operators, each of which can be charged for once."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self._items = [_Item(step, step.calls) for step in steps if step.name]
        self._items.sort(key=lambda item: -item.step.ms / (item.step.calls * item.step.size[1]))
        self._names = {item.step.name for item in self._items}
        self.arithmetic_ms = self.moved_ms = 0.0
        self.by_name: defaultdict[str, float] = defaultdict(float)

    def match(self, wanted: Iterable[_Item], key: Callable[[Step], Hashable]) -> None:
        alike = defaultdict(list)
        for item in self._items:
            alike[key(item.step)].append(item)
        for item in wanted:
            for ours in alike[key(item.step)]:
                calls = min(item.left, ours.left)
                item.left -= calls
                item.fused += calls * max(0, item.step.elementwise - ours.step.elementwise)
                self._use(ours, calls, item.step.called_as)

    def take_idle_biases(self) -> None:
        """Leaving one out, between two operators that torch still runs, takes an argument and no kernel."""
        by_torch: defaultdict[int, float] = defaultdict(float)
        for item in self._items:
            taken = item.step.calls - item.left
            if item.step.idle_between is None:
                by_torch[item.step.size[1]] += taken
            for size in item.step.idle_between or ():
                by_torch[size] -= taken
        for item in self._items:
            if sizes := item.step.idle_between:
                calls = max(0.0, min(item.left, *(by_torch[size] for size in sizes)))
                self._use(item, calls, item.step.called_as)
                for size in sizes:
                    by_torch[size] -= calls

    def pay_by_count(self, item: _Item) -> None:
        step, name = item.step, item.step.called_as
        elementwise = item.left * step.elementwise
        if step.name not in self._names and not step.products:
            if step.opaque and elementwise > SMALL_OPERATOR:
                elementwise = math.inf
            elif not _SINGLE.fullmatch(step.name):
                elementwise *= 2
        products = item.left * step.products
        surplus = products - sum(each.left * each.step.products for each in self._items)
        # A product with none to match, such as a sum by a matrix of ones, stands for other operators.
        if not self.take(name, ["products"], products, step.name):
            elementwise += products
        else:
            self._take_biases(name, surplus)
        self.take(name, _ARITHMETIC, elementwise + item.fused, step.name)
        self.take(name, ["moved"], item.left * step.moved, step.name)

    def _take_biases(self, called_as: str, count: float) -> None:
        """A convolution that is larger than the reference's may add them, as the weights of a channel of ones."""
        for item in self._items:
            if item.step.is_bias and count > 0:
                calls = min(item.left, count / item.step.elementwise)
                count -= calls * item.step.elementwise
                self._use(item, calls, called_as)

    def take(
        self, called_as: str, kinds: Sequence[str], count: float, like: str = "", most_ms: float = math.inf
    ) -> float:
        """Uses up that many operations of these kinds, in order, and gives their price."""
        before = self.by_name[called_as]
        for kind in kinds if count else ():
            offered = [item for item in self._items if item.left and item.step.size[0] == kind]
            for item in sorted(offered, key=lambda item: item.step.name != like):
                calls = min(item.left, max(0.0, count) / item.step.size[1])
                if item.step.ms:
                    allowed_ms = max(0.0, most_ms - (self.by_name[called_as] - before))
                    calls = min(calls, allowed_ms * item.step.calls / item.step.ms)
                count -= calls * item.step.size[1]
                self._use(item, calls, called_as)
        return self.by_name[called_as] - before

    def _use(self, item: _Item, calls: float, called_as: str) -> None:
        item.left -= calls
        ms = calls * item.step.ms / item.step.calls
        self.by_name[called_as] += ms
        if item.step.size[0] == "moved":
            self.moved_ms += ms
        else:
            self.arithmetic_ms += ms
