"""Which extreme inputs a problem's reductions can be checked on, without failing an honest kernel."""

import re
from collections.abc import Iterable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from kernelbench_env.harness.buffers import tensors_in
from kernelbench_env.harness.messages import Step
from kernelbench_env.judge.reference import Case, Reference
from kernelbench_env.protocols import FAINT, SPIKED

# Operators that sum, those that pick an extreme, and those that take very large or small values as well as any others.
_SUMS = re.compile(r"sum|mean|cumsum|\w*(var|std)\w*|\w*norm\w*|(mse|smooth_l1|huber)_loss|\w*avg_pool\w*")
_EXTREMES = re.compile(r"(a|arg|cum)?(max|min)|\w*max_pool\w*")
_TAME = re.compile(r"add|r?sub|mul|div|neg|abs|pow|r?sqrt|reciprocal|clamp\w*|a?(max|min)\w*|where|[gl][te]|eq|ne")
_MOST_IF_FAINT = 0.25  # eight times their scale


def fitting(steps: Iterable[Step]) -> tuple[str, ...]:
    """Beside an exponential, extreme inputs would fail kernels that are right on all that a model meets."""
    names = {step.name for step in steps if step.elementwise}
    sums, extremes, tame = ({name for name in names if kind.fullmatch(name)} for kind in (_SUMS, _EXTREMES, _TAME))
    if names - sums - extremes - tame:
        return ()
    return (SPIKED, FAINT) if sums else (FAINT,) if extremes else ()


def is_fair(reference: Reference, case: Case) -> bool:
    """Faint inputs that get an offset before they are summed vary too little for a variance taken in one pass."""
    if case.distribution != FAINT:
        return True
    with reference.rewound(case) as values, _Summands() as summands:
        reference.model(*values)
    return summands.largest <= _MOST_IF_FAINT


class _Summands(TorchDispatchMode):
    largest = 0.0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # saves importing it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for summed in tensors_in(args[:1]) if _SUMS.fullmatch(func.overloadpacket.__name__.strip("_")) else ():
            if summed.is_floating_point() and summed.numel():
                self.largest = max(self.largest, -float(summed.min()), float(summed.max()))
        return func(*args, **kwargs or {})
