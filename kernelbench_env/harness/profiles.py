"""Where one call's time went: to each of torch's operators, to other libraries, or to the submission's own kernels."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from kernelbench_env.harness.arithmetic import FREE, Cost, Operator, is_plain, own_cost
from kernelbench_env.harness.messages import MAX_STEPS, OwnKernel, Profile, Step
from kernelbench_env.verdict import Hotspot

HOTSPOTS = 3
# What a fused operator does beside its products, in passes: generous, since it is never charged above the baseline.
ATTENTION_PASSES, ACTIVATION_PASSES = 12, 8
_FREE = Step(name="", called_as="")


class Owner(IntEnum):
    UNKNOWN = 0
    OWN = 1
    TORCH = 2
    VENDOR = 3


class Launch(NamedTuple):
    """One line of the probe's timeline: a kernel, or a copy, which has no name."""

    name: str
    start_ns: int
    end_ns: int
    owner: int
    operator: int  # the id of the innermost operator that launched it, or 0
    graph: int  # names the replay that it was part of, or 0
    blocks: int = 0
    threads: int = 0
    shared_bytes: int = 0
    registers: int = 0
    local_bytes: int = 0


@dataclass
class _Node:
    op: Operator
    children: list["_Node"] = field(default_factory=list)

    def below(self) -> Iterator["_Node"]:
        yield self
        for child in self.children:
            yield from child.below()


def gpu_profile(operators: Sequence[Operator], launches: Sequence[Launch], followed_replays: int) -> Profile:
    """`followed_replays` counts the graphs whose captured operators are among `operators`."""
    replayed = [each for each in launches if each.graph and each.owner == Owner.TORCH]
    if len({each.graph for each in replayed if each.name}) > followed_replays:
        replayed = []  # nothing says what they compute, just as for a vendor's kernels
    by_operator, by_name, vendor = defaultdict(list), defaultdict(list), []
    for launch in set(launches) - set(replayed):
        if launch.operator and not launch.graph and launch.owner == Owner.TORCH:
            by_operator[launch.operator].append(launch)
        elif launch.owner == Owner.OWN or not launch.name:
            by_name[launch.name or "memory copies"].append(launch)
        else:
            vendor.append(launch)
    steps = _steps(_trees(operators), {op: _busy_ms(own) for op, own in by_operator.items()})
    others = {"vendor libraries": _busy_ms(vendor), "torch, in a CUDA graph": _busy_ms(replayed)}
    return Profile(
        steps=steps,
        own_ms=_busy_ms(launch for own in by_name.values() for launch in own),
        vendor_ms=_busy_ms(vendor),
        replayed_ms=_busy_ms(replayed),
        kernels=sum(bool(launch.name) for launch in launches),
        has_graphs=any(launch.graph for launch in launches),
        hotspots=_hotspots(steps, {name: _busy_ms(own) for name, own in by_name.items()} | others),
        costliest=_costliest(by_name.values()),
    )


def _costliest(by_name: Iterable[Sequence[Launch]]) -> OwnKernel | None:
    """The longest launch of the kernel that took longest."""
    if not (launches := max((each for each in by_name if each[0].threads), key=_busy_ms, default=None)):
        return None
    longest = max(launches, key=lambda launch: launch.end_ns - launch.start_ns)
    return OwnKernel(**longest._asdict(), ms=_busy_ms([longest]))


def cpu_profile(operators: Sequence[Operator], ms: float, kernel_ms: Mapping[str, float]) -> Profile:
    """All the time outside torch's operators is the submission's own, its Python included."""
    trees = _trees(operators)
    own_times = {
        node.op.id: max(0, node.op.nanoseconds - sum(child.op.observed_nanoseconds for child in node.children)) / 1e6
        for tree in trees
        for node in tree.below()
    }
    steps = _steps(trees, own_times)
    own_ms = max(0.0, ms - sum(tree.op.observed_nanoseconds for tree in trees) / 1e6)
    return Profile(steps=steps, own_ms=own_ms, hotspots=_hotspots(steps, kernel_ms))


def _trees(operators: Iterable[Operator]) -> list[_Node]:
    pending: defaultdict[tuple[int, int], list[_Node]] = defaultdict(list)
    for op in operators:
        if op.builtin:
            pending[op.thread, op.depth].append(_Node(op, pending.pop((op.thread, op.depth + 1), [])))
    return [node for nodes in pending.values() for node in nodes]


def _steps(trees: Iterable[_Node], operator_ms: Mapping[int, float]) -> tuple[Step, ...]:
    """The operators that do the work, rather than those that call them, so that a convolution and its bias are two."""
    in_order: list[Step] = []
    each_ms: list[float] = []
    free_ms: list[float] = []

    def visit(node: _Node, called_as: str) -> Cost:
        op, whole = node.op, own_cost(node.op)
        if whole is FREE:  # as most are
            free_ms.append(operator_ms.get(op.id, 0.0))
            return visit_children(node, called_as)
        inside = list(node.below()) if whole.contractions else []
        if whole.contractions and not any(own_cost(each.op).contractions for each in inside[1:]):
            cost, inner = whole, FREE
        else:
            inner, inside = visit_children(node, called_as), [node]
            cost = Cost(*(max(0, ours - theirs) for ours, theirs in zip(whole, inner, strict=True)))
        name = op.name.partition("::")[2].strip("_")[:80]
        step = _FREE
        if any(cost):
            fused = _fused_passes(name, op)
            step = Step(
                name=name,
                called_as=called_as[:80],
                products=cost.contractions,
                elementwise=max(0, cost.arithmetic - cost.contractions) + fused,
                moved=cost.moved + fused * name.startswith("scaled_dot_product"),  # it also spares the copies
                element_bytes=op.element_bytes,
                opaque=not (cost.contractions or is_plain(op)),
            )
        in_order.append(step)
        each_ms.append(sum(operator_ms.get(each.op.id, 0.0) for each in inside))
        return cost.plus(inner)

    def visit_children(node: _Node, called_as: str) -> Cost:
        total = FREE
        for child in node.children:
            total = total.plus(visit(child, called_as))
        return total

    for tree in trees:
        visit(tree, tree.op.name)
    _mark_idle_biases(in_order)
    times: defaultdict[Step, list[float]] = defaultdict(list, {_FREE: free_ms} if free_ms else {})
    for step, ms in zip(in_order, each_ms, strict=True):
        times[step].append(ms)
    steps = [step.model_copy(update={"calls": len(calls), "ms": sum(calls)}) for step, calls in times.items()]
    if rest := steps[MAX_STEPS - 1 :]:
        summary = Step(name="other", called_as="other", elementwise=1, opaque=True, ms=sum(step.ms for step in rest))
        steps[MAX_STEPS - 1 :] = [summary]
    return tuple(steps)


def _mark_idle_biases(steps: list[Step]) -> None:
    """Those that come right before a batch norm."""
    named = [n for n, step in enumerate(steps) if step.name]
    for before, n in itertools.pairwise(named):
        product, bias = steps[before], steps[n]
        if product.products and bias.is_bias:
            after = next((step for step in steps[n + 1 :] if step.size[1] >= bias.elementwise), _FREE)
            if "batch_norm" in after.name:
                steps[n] = bias.model_copy(update={"idle_between": (product.products, after.elementwise)})


def _fused_passes(name: str, op: Operator) -> int:
    if name.startswith("scaled_dot_product") and len(op.inputs) > 1 and len(op.inputs[1].shape) > 1:
        return ATTENTION_PASSES * math.prod(op.inputs[0].shape[:-1]) * op.inputs[1].shape[-2]
    if op.outputs and re.search(r"(mm|convolution\w*|add)_(activation|relu|pointwise)", name):
        return ACTIVATION_PASSES * math.prod(op.outputs[0].shape)
    return 0


def _busy_ms(launches: Iterable[Launch]) -> float:
    """Kernels that overlap count once."""
    busy = reached = 0
    for launch in sorted(launches, key=lambda launch: launch.start_ns):
        busy += max(0, launch.end_ns - max(launch.start_ns, reached))
        reached = max(reached, launch.end_ns)
    return busy / 1e6


def _hotspots(steps: Iterable[Step], kernel_ms: Mapping[str, float]) -> tuple[Hotspot, ...]:
    times: defaultdict[str, float] = defaultdict(float, kernel_ms)
    for step in steps:
        times[step.called_as or "allocations and fills"] += step.ms
    total = sum(times.values())
    costliest = sorted(times.items(), key=lambda item: -item[1])[:HOTSPOTS]
    return tuple(Hotspot(name=name[:80], share=ms / total) for name, ms in costliest if ms)
