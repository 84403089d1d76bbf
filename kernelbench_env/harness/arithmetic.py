"""How much arithmetic a list of torch operators does.

The count should not depend on spelling: `silu(x)` costs what `x * sigmoid(x)` does, and `linear` what `matmul` plus
`add` does. Allocations, fills, copies and views cost nothing.
"""

import functools
import math
import operator
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch


class Operand(NamedTuple):
    shape: list[int]
    fingerprint: str | None


class Operator(NamedTuple):
    """One line of the probe's log. An operator comes after those that it called."""

    id: int
    thread: int
    depth: int
    name: str
    overload: str
    builtin: bool
    transposed: bool  # its first boolean argument, which means that only to `convolution` and its backward
    scaled: bool  # its last numeric argument is not 1
    element_bytes: int  # of its first floating-point input
    nanoseconds: int
    observed_nanoseconds: int  # with the probe's own work
    inputs: list[Operand]
    outputs: list[Operand]
    before: str | None = None  # fingerprints of all the memory of which it writes only a part
    after: str | None = None


class Cost(NamedTuple):
    arithmetic: int = 0
    contractions: int = 0
    moved: int = 0

    def plus(self, other: "Cost") -> "Cost":
        return self if other is FREE else other if self is FREE else Cost(*map(operator.add, self, other))


FREE = Cost()
FILLS = re.compile(
    r"(new_)?(empty|zeros|ones|full|rand|randn|randint)(_like|_strided|_permuted)?|fill|zero|arange|eye|linspace"
    r"|scalar_tensor|uniform|normal|random|bernoulli|resize|resize_as|set|local_scalar_dense|record_stream|is_\w+"
    r"|unsafe_view|unsafe_split\w*|detach|lift\w*|use_cudnn\w+|fused_sdp_choice|efficientzerotensor"
)
COPIES = re.compile(
    r"copy|clone|to_copy|copy_from|cat|stack|repeat|flip|roll|index|index_select|gather|embedding|\w+_pad\w*|\w+_copy"
    r"|pixel_(un)?shuffle|channel_shuffle|im2col|cudnn_rnn_flatten_weight"
)
MATRIX_PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addbmm", "addmv", "addmm_activation"}
MATRIX_PRODUCTS |= {"scaled_mm", "scaled_mm_v2", "int_mm"}
TAKES_ALPHA = {"add", "sub", "rsub", "addcmul", "addcdiv", "addmm", "baddbmm", "addbmm", "addmv"}
SINGLE_PASS = re.compile(
    r"sum|mean|prod|(arg|a)?(max|min)|aminmax|any|all|cum\w+|\w*pool\w*|upsample\w+|tri[ul]|masked_fill|where|threshold"
    r"|native_dropout|nll_loss\w*|scatter\w*|index_\w+|topk|sort|prelu_kernel|glu|col2im|floor_divide"
)
# Passes over the data, for operators that fuse several.
PASSES = {
    r"(native|cudnn)_(batch|layer|group)_norm\w*|batch_norm\w+": 7,
    r"gelu": 8,
    r"(log_|safe_)?softmax|fused_rms_norm|smooth_l1_loss|huber_loss|logsumexp|hardswish|mish|elu|celu": 5,
    r"var|std|var_mean|std_mean|linalg_vector_norm|norm|mse_loss|softplus|hardsigmoid|lerp|leaky_relu": 3,
    r"silu|addcmul|addcdiv|xlogy|log_sigmoid_forward|rsqrt|log1p|expm1": 2,
}


def total_cost(operators: Iterable[Operator]) -> Cost:
    pending: defaultdict[tuple[int, int], Cost] = defaultdict(lambda: FREE)
    for op in operators:
        if op.builtin:
            inner = pending.pop((op.thread, op.depth + 1), FREE)
            whole = inner if (own := own_cost(op)) is FREE else Cost(*map(max, own, inner))
            pending[op.thread, op.depth] = pending[op.thread, op.depth].plus(whole)
    return functools.reduce(Cost.plus, pending.values(), FREE)


def is_arithmetic(name: str) -> bool:
    """Whether ATen has an operator of this name that is more than a fill, a copy or a view."""
    packet = getattr(torch.ops.aten, name, None)
    if packet is None or FILLS.fullmatch(name.strip("_")) or COPIES.fullmatch(name.strip("_")):
        return False
    return not any(getattr(packet, overload).is_view for overload in packet.overloads())


def is_plain(op: Operator) -> bool:
    """Whether `own_cost` knows what it does."""
    name, known = op.name.partition("::")[2].strip("_"), _overload(op.name, op.overload)
    listed = any(re.fullmatch(pattern, name) for pattern in (SINGLE_PASS.pattern, COPIES.pattern, *PASSES))
    return listed or (known is not None and torch.Tag.pointwise in known.tags)


@functools.cache
def _overload(name: str, overload: str) -> Any:
    space, _, short = name.partition("::")
    try:
        return getattr(getattr(getattr(torch.ops, space), short), overload or "default")
    except (AttributeError, RuntimeError):
        return None


@functools.cache
def _is_free(name: str, overload: str) -> bool:
    return bool(FILLS.fullmatch(name.partition("::")[2].strip("_"))) or _only_delegates(name, overload)


def _only_delegates(name: str, overload: str) -> bool:
    if (op := _overload(name, overload)) is None:
        return False
    # Unlike the operator's own method, this does not count the decompositions that Python registers.
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    try:
        composite = has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU") and not has_kernel("CUDA")
    except RuntimeError:
        return False
    return bool(composite or op.is_view or torch.Tag.inplace_view in op.tags)


def own_cost(op: Operator) -> Cost:
    """With what it calls, as far as its own arguments tell."""
    if _is_free(op.name, op.overload):
        return FREE
    name = op.name.partition("::")[2].strip("_")
    written = math.prod(op.outputs[0].shape) if op.outputs else 0
    if COPIES.fullmatch(name):
        return Cost(moved=written)
    scaling = written if op.scaled and name in TAKES_ALPHA else 0
    if products := _multiply_adds(name, op, written):
        has_bias = len(op.inputs) > 2 and op.overload != "out"
        return Cost(2 * products + written * has_bias + scaling, 2 * products)
    largest = max((math.prod(operand.shape) for operand in op.inputs + op.outputs), default=0)
    return Cost(largest * _passes(name) + scaling)


@functools.cache
def _passes(name: str) -> int:
    return next((passes for pattern, passes in PASSES.items() if re.fullmatch(pattern, name)), 1)


def _multiply_adds(name: str, op: Operator, written: int) -> int:
    shapes = [operand.shape for operand in op.inputs]
    if len(shapes) < 2 or not shapes[0] or not shapes[1]:
        return 0
    if name in MATRIX_PRODUCTS:
        return written * shapes[1 if "add" in name else 0][-1]
    if name == "convolution_backward":  # of the output's gradient, the input and the weight
        positions = math.prod(shapes[1 if op.transposed else 0])
        return positions * math.prod(shapes[2][1:]) * sum(len(each.shape) > 1 for each in op.outputs)
    if name.startswith("scaled_dot_product") and name.endswith("backward"):
        return 2 * math.prod(shapes[1][:-1]) * shapes[2][-2] * (shapes[1][-1] + shapes[3][-1])
    if "conv" in name and "convert" not in name:
        transposed = op.transposed if name.startswith("convolution") else "transpose" in name
        positions = math.prod(shapes[0]) if transposed else written
        return positions * math.prod(shapes[1][1:])
    if name.startswith("scaled_dot_product") and len(shapes) > 2:
        query, key, value = shapes[:3]
        return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    if "rnn" in name:
        return math.prod(shapes[0][:-1]) * sum(math.prod(shape) for shape in shapes[1:] if len(shape) == 2)
    return 0
