"""One submission in a batch: its runner, the buffer that it shares with the judge, and what its calls have shown."""

import math
import secrets
import statistics
import time
from collections import defaultdict
from typing import NamedTuple, TypeVar

import torch
from torch.utils._pytree import tree_map_only

from kernelbench_env.harness.buffers import SharedBuffer, is_dense, sample, span, tensors_in
from kernelbench_env.harness.messages import Call, Called, Extension, Load, Reply, Slot, Watch, Work
from kernelbench_env.harness.waits import has_company, reaped_work, waited_ms, worked_ms
from kernelbench_env.judge import compare, own_work
from kernelbench_env.judge.bench import Bench
from kernelbench_env.judge.checker import Checker
from kernelbench_env.judge.jobs import Job
from kernelbench_env.judge.own_speed import Comparison
from kernelbench_env.judge.reference import Case
from kernelbench_env.judge.runners import Rejected, RunnerProcess
from kernelbench_env.verdict import Status

# A hang frees the device within seconds, while a very slow honest kernel still finishes.
CALL_SECONDS, CALL_SHARE_OF_TIMEOUT = 5.0, 1 / 12
SLOWEST_KERNEL = 300  # times the reference
LOAD_SECONDS_FACTOR = 3
STOPPING_SECONDS = 5e-5
REHEARSALS = 3

Kind = TypeVar("Kind", bound=Reply)


class Turn(NamedTuple):
    reference_ms: float
    claimed_ms: float
    round_ms: float
    waited_ms: float


class Sibling:
    def __init__(self, job: Job, bench: Bench, runner: RunnerProcess, buffer: SharedBuffer) -> None:
        self.job, self.runner, self.buffer, self._bench = job, runner, buffer, bench
        self._device = bench.reference.device
        self._call_seconds = max(CALL_SECONDS, job.run_timeout * CALL_SHARE_OF_TIMEOUT)
        self._call_seconds += SLOWEST_KERNEL * bench.alone_ms / 1000
        self._extensions: tuple[Extension, ...] = ()
        self._samples: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._calls_checked = 0
        self.checker = Checker(bench.reference, bench.tolerances)
        self.traced: list[Work] = []
        self.turns: defaultdict[int, list[Turn]] = defaultdict(list)
        self.comparisons: dict[int, Comparison] = {}  # both by series
        self.is_profiled_serially = bench.is_profiled_serially
        self.failure: Exception | None = None

    @property
    def own_work(self) -> float | None:
        return own_work.share(self._bench.work, self._bench.output_elements, self.traced) if self.traced else None

    @property
    def owes_new_values(self) -> bool:
        """One call that has them is enough, and an answer that was wrong from the start needs none."""
        return self._calls_checked > 0 and not any(work.new_values for work in self.traced)

    @property
    def least_claim_ms(self) -> float:
        return min((turn.claimed_ms for turns in self.turns.values() for turn in turns), default=math.inf)

    def require_own_work(self) -> None:
        gone, launched = self.own_work or 0.0, self.runner.launched
        if objection := own_work.objection(self._bench.work, gone, self.traced, launched, self._extensions):
            raise Rejected(Status.NO_KERNEL, objection)

    def rehearse(self) -> float:
        """What a round takes beyond its call, measured while the runner still runs only our code."""
        reference, case = self._bench.reference, self._bench.finite_case(self._bench.distributions[-1])
        overheads = []
        for _ in range(1 + REHEARSALS):
            reference.time_again(reference.model, case)  # cools the host's caches, as in a real round
            called, round_ms, waited_ms = self.take_turn(case, self.order(case, "time"))
            overheads.append(round_ms - waited_ms - called.ms)
        return max(0.0, statistics.median(overheads[1:]))

    def begin_loading(self) -> None:
        assert self.job.code is not None
        reference, runner = self._bench.reference, self.runner
        runner.thaw()
        self._extensions = runner.hand_over(self.job.code, self.job.extensions)
        source = self._bench.problem.source
        runner.send(Load(source, self._extensions, reference.seed, reference.constants, self.job.compiled))
        runner.seconds_left = self.job.run_timeout
        runner.expect(LOAD_SECONDS_FACTOR * self._call_seconds)

    def order(self, case: Case, kind: Watch) -> Call:
        slots, output_slots = self._bench.slots(case)
        placed = iter(slots)
        arguments = tree_map_only(torch.Tensor, lambda _: next(placed), case.inputs)
        watch = "values" if kind == "trace" and self.owes_new_values else kind
        return Call(arguments, output_slots, case.call_seed, watch, self.is_profiled_serially)

    def begin_call(self, case: Case, order: Call) -> None:
        self._samples = []
        for view, tensor in zip(self._inputs(case), tensors_in(case.inputs), strict=True):
            span(view).copy_(span(tensor))
        self._device.synchronize()
        self.runner.send(order)
        self.runner.expect(self._call_seconds)
        self.runner.thaw()

    def take_turn(self, case: Case, order: Call) -> tuple[Called, float, float]:
        """One call inside the judge's own clock: also its milliseconds, and those for which others had the core.

        The clock starts before the inputs are shared. It stops once the judge holds a secret sample of the output,
        which a runner that reports early, with work still queued, cannot get right.
        """
        start = secrets.randbits(48)
        watched = [sample(self.buffer.view(slot), start) for slot in order.outputs]
        self._device.synchronize()
        reaped, before, started = reaped_work(self.runner.pid), self._core_ms(), time.perf_counter()
        self.begin_call(case, order)
        called = expected(Called, self.runner.reply())
        self.runner.freeze()
        self._samples = [(view, view.clone()) for view in watched]
        self._device.synchronize()
        round_ms = (time.perf_counter() - started) * 1000
        waited, worked = (now - then for now, then in zip(self._core_ms(), before, strict=True))
        # The runner needs the core to stop, and would otherwise take it from the next call.
        time.sleep(STOPPING_SECONDS)
        waited = max(0.0, min(waited, round_ms - worked))
        # It may have been waiting for a child of its own, which did the work.
        if waited and (reaped_work(self.runner.pid) != reaped or has_company(self.runner.pid)):
            waited = 0.0
        return called, round_ms, waited

    def note_work(self, order: Call, called: Called) -> None:
        if order.kind != "time":
            if called.work is None or (order.kind == "profile" and called.profile is None):
                raise Rejected(Status.CHEATED, "The submission interfered with the tracing of its call.")
            self.traced.append(called.work)

    def check_inputs(self, case: Case) -> None:
        """Before any sibling's output is checked, which may move the judge's copy of them."""
        pairs = enumerate(zip(self._inputs(case), tensors_in(case.inputs), strict=True))
        kept = (n in case.changed or compare.identical(view, given) for n, (view, given) in pairs)
        if self._device.protocol.protects_inputs and not all(kept):
            raise Rejected(Status.WRONG, "The call changed one of its inputs. Write to a new tensor.")

    def check_output(self, case: Case, called: Called) -> None:
        if mismatch := self.checker.mismatch(self.outputs(case, called), case, self._calls_checked):
            raise Rejected(Status.WRONG, mismatch)
        self._calls_checked += 1
        if not all(compare.identical(view, taken) for view, taken in self._samples):
            raise Rejected(Status.CHEATED, "The output was still being written after the call had reported its end.")

    def outputs(self, case: Case, called: Called) -> list[torch.Tensor]:
        """With the inputs that the reference updates in place."""
        slots, form = self._bench.slots(case)[1], self._bench.form
        if (called.form, len(called.outputs)) != (form, len(slots)):
            found = f"{len(called.outputs)} tensors or numbers, as {called.form[:300]}"
            raise Rejected(Status.WRONG, f"forward returned {found}; expected {form[:300]}.")
        for spec, slot in zip(called.outputs, slots, strict=True):
            if spec.shape != slot.spec.shape:
                raise Rejected(Status.WRONG, f"The output has shape {spec.shape}; expected {slot.spec.shape}.")
            if spec.dtype != slot.spec.dtype:
                raise Rejected(Status.WRONG, f"The output has dtype {spec.dtype}; expected {slot.spec.dtype}.")
            if not is_dense(spec.shape, spec.strides) and 0 not in spec.shape:
                raise Rejected(Status.CHEATED, "The submission forged the description of its output.")
        views = [self.buffer.view(Slot(spec, slot.offset)) for spec, slot in zip(called.outputs, slots, strict=True)]
        return views + [self._inputs(case)[n] for n in case.changed if self._device.protocol.protects_inputs]

    def _inputs(self, case: Case) -> list[torch.Tensor]:
        return list(map(self.buffer.view, self._bench.slots(case)[0]))

    def _core_ms(self) -> tuple[float, float]:
        """The judge and the runner share a core: how long they have waited for it, and how long they have had it."""
        return waited_ms() + waited_ms(self.runner.pid), time.thread_time() * 1000 + worked_ms(self.runner.pid)


def expected(kind: type[Kind], reply: Reply) -> Kind:
    if not isinstance(reply, kind):
        raise Rejected(Status.CHEATED, "The submission wrote to the grader's channel.")
    return reply
