"""One submission in a batch: its runner, the buffer that it shares with the judge, and what its calls have shown."""

import math
import secrets
import statistics
import time
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from torch.utils._pytree import tree_map_only

from kernelbench_env.harness.buffers import SharedBuffer, is_dense, sample, span, tensors_in
from kernelbench_env.harness.gauges import Lookout
from kernelbench_env.harness.messages import Call, Called, Extension, Load, Reply, Slot, Watch, Weigh, Weighed, Work
from kernelbench_env.harness.waits import has_company, reaped_work, waited_ms, worked_ms
from kernelbench_env.judge import compare, diagnosis, own_work
from kernelbench_env.judge.bench import Bench, TimedBench
from kernelbench_env.judge.checker import Checker
from kernelbench_env.judge.jobs import Job
from kernelbench_env.judge.own_speed import Comparison
from kernelbench_env.judge.reference import Case
from kernelbench_env.judge.runners import Rejected, RunnerProcess
from kernelbench_env.judge.suite import Suite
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


class Tally:
    """What a sibling's calls at one timed workload have shown."""

    def __init__(self, bench: TimedBench) -> None:
        self.bench = bench
        self.turns: defaultdict[int, list[Turn]] = defaultdict(list)
        self.comparisons: dict[int, Comparison] = {}  # both by series
        self.is_profiled_serially = bench.is_profiled_serially

    @property
    def least_claim_ms(self) -> float:
        return min((turn.claimed_ms for turns in self.turns.values() for turn in turns), default=math.inf)


class Sibling:
    def __init__(self, job: Job, suite: Suite, runner: RunnerProcess, buffer: SharedBuffer) -> None:
        self.job, self.runner, self.buffer, self._suite, self._device = job, runner, buffer, suite, suite.device
        self._call_seconds = max(CALL_SECONDS, job.run_timeout * CALL_SHARE_OF_TIMEOUT)
        self._call_seconds += SLOWEST_KERNEL * max(bench.alone_ms for bench in suite.timed) / 1000
        self._extensions: tuple[Extension, ...] = ()
        self._samples: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._calls_checked = 0
        self._checkers = {bench: Checker(bench.reference, bench.tolerances) for bench in suite.benches}
        self.tallies: dict[Bench, Tally] = {bench: Tally(bench) for bench in suite.timed}
        self._traced: defaultdict[Bench, list[Work]] = defaultdict(list)
        self.failure: Exception | None = None
        self.bench: Bench = suite.benches[0]
        """That of its last call."""
        self.has_called = self.values_differ = self.wants_weights = False
        self.wrong_values = ""

    @property
    def own_work(self) -> float | None:
        shares = list(map(self._own_work_at, self._traced))
        return statistics.fmean(shares) if shares else None

    @property
    def untaken(self) -> list[Bench]:
        """Its workloads that are not timed, and at which its own kernels took over nothing."""
        return [bench for bench in self._traced if bench not in self.tallies and not self._own_work_at(bench)]

    @property
    def owes_new_values(self) -> bool:
        """One call that has them is enough, and an answer that was wrong from the start needs none."""
        return self._calls_checked > 0 and not any(work.new_values for work in self._works)

    def require_own_work(self) -> None:
        gone, launched = self.own_work or 0.0, self.runner.launched
        if objection := own_work.objection(self._suite.timed[-1].work, gone, self._works, launched, self._extensions):
            raise Rejected(Status.NO_KERNEL, objection)

    def rehearse(self, bench: TimedBench, lookout: Lookout) -> float:
        """What a round takes beyond its call, measured while the runner still runs only our code."""
        reference, case = bench.reference, bench.case(bench.distributions[-1])
        order, overheads = self.order(bench, case, "time"), []
        self.take_turn(case, order)  # the first pays for page faults
        for _ in range(REHEARSALS):
            # Both come before a real round. With warmer caches, the harness would seem quicker than it is there.
            lookout.look()
            reference.time_again(reference.model, case)
            called, round_ms, waited_ms = self.take_turn(case, order)
            overheads.append(round_ms - waited_ms - called.ms)
        return max(0.0, statistics.median(overheads))

    def begin_loading(self) -> None:
        assert self.job.code is not None
        runner, blueprints = self.runner, [build.blueprint for build in self._suite.builds]
        runner.thaw()
        self._extensions = runner.hand_over(self.job.code, self.job.extensions)
        if self.job.loads_weights:
            blueprints = [replace(each, checkpoint_seed=each.seed) for each in blueprints]
        self.load = Load(self._suite.problem.source, self._extensions, tuple(blueprints), self.job.compiled)
        runner.send(self.load)
        runner.seconds_left = self.job.run_timeout
        runner.expect(LOAD_SECONDS_FACTOR * self._call_seconds)

    def order(self, bench: Bench, case: Case, kind: Watch) -> Call:
        self.bench, placed = bench, iter(bench.input_slots)
        arguments = tree_map_only(torch.Tensor, lambda _: next(placed), case.inputs)
        watch = "values" if kind == "trace" and self.owes_new_values else kind
        serial = bench in self.tallies and self.tallies[bench].is_profiled_serially
        places = self._suite.benches.index(bench), self._suite.builds.index(bench.reference.build)
        return Call(arguments, bench.output_slots, case.call_seed, watch, serial, *places)

    def about_weights(self) -> str:
        """For a wrong answer's feedback, if they may be the cause. Sets `wants_weights` if loading them may mend it."""
        build = self.bench.reference.build
        if not build.weight_bytes:
            return ""
        self.runner.send(Weigh(self._suite.builds.index(build), build.weights()))
        self.runner.expect(self._call_seconds)
        self.runner.resume()
        weighed = expected(Weighed, self.runner.reply())
        self.runner.freeze()
        loaded = self.job.loads_weights or build.blueprint.checkpoint_seed is not None
        self.wants_weights = weighed.loadable and not loaded
        if weighed.lacks:
            rule = "Keep the reference's names and shapes" + ", or create parameters in its order" * (not loaded)
            return f" Its weights may be the cause: no tensor of it has the values of `{weighed.lacks}`. {rule}."
        return " Its weights came by `load_state_dict`, after its constructor had run." * loaded

    def begin_call(self, case: Case, order: Call) -> None:
        self._samples, self.has_called = [], not self.runner.trusted
        for view, tensor in zip(self._inputs, tensors_in(case.inputs), strict=True):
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
            self._traced[self.bench].append(called.work)

    def check_inputs(self, case: Case) -> None:
        """Before any sibling's output is checked, which may move the judge's copy of them."""
        pairs = enumerate(zip(self._inputs, tensors_in(case.inputs), strict=True))
        kept = (n in case.changed or compare.identical(view, given) for n, (view, given) in pairs)
        if self._device.protocol.protects_inputs and not all(kept):
            raise Rejected(Status.WRONG, "The call changed one of its inputs. Write to a new tensor.")

    def check_output(self, case: Case, called: Called) -> None:
        outputs = self._outputs(case, called)
        if mismatch := self._checkers[self.bench].mismatch(outputs, case, self._calls_checked):
            self.values_differ = True
            if self.job.depth == "debug":
                self.wrong_values = diagnosis.worst_values(self.bench.reference, case, outputs)
            raise Rejected(Status.WRONG, mismatch)
        self._calls_checked += 1
        if not all(compare.identical(view, taken) for view, taken in self._samples):
            raise Rejected(Status.CHEATED, "The output was still being written after the call had reported its end.")

    def is_wrong(self, case: Case, called: Called) -> bool:
        return bool(self._checkers[self.bench].mismatch(self._outputs(case, called), case, explained=False))

    def _outputs(self, case: Case, called: Called) -> list[torch.Tensor]:
        """With the inputs that the reference updates in place."""
        slots, form = self.bench.output_slots, self.bench.form
        if (called.form, len(called.outputs)) != (form, len(slots)):
            found = f"{len(called.outputs)} tensors or numbers, as {called.form[:300]}"
            raise Rejected(Status.WRONG, f"forward returned {found}; expected {form[:300]}.")
        for n, (spec, slot) in enumerate(zip(called.outputs, slots, strict=True)):
            for part in ("shape", "dtype"):
                if (has := getattr(spec, part)) != (wanted := getattr(slot.spec, part)):
                    name = self.bench.reference.name_of(n, case)
                    raise Rejected(Status.WRONG, f"{name} has {part} {has}; expected {wanted}.")
            if not is_dense(spec.shape, spec.strides) and 0 not in spec.shape:
                raise Rejected(Status.CHEATED, "The submission forged the description of its output.")
        views = [self.buffer.view(Slot(spec, slot.offset)) for spec, slot in zip(called.outputs, slots, strict=True)]
        return views + [self._inputs[n] for n in case.changed if self._device.protocol.protects_inputs]

    @property
    def _inputs(self) -> list[torch.Tensor]:
        return list(map(self.buffer.view, self.bench.input_slots))

    @property
    def _works(self) -> list[Work]:
        return [work for works in self._traced.values() for work in works]

    def _own_work_at(self, bench: Bench) -> float:
        return own_work.share(bench.work, bench.output_elements, self._traced[bench])

    def _core_ms(self) -> tuple[float, float]:
        """The judge and the runner share a core: how long they have waited for it, and how long they have had it."""
        return waited_ms() + waited_ms(self.runner.pid), time.thread_time() * 1000 + worked_ms(self.runner.pid)


def expected(kind: type[Kind], reply: Reply) -> Kind:
    if not isinstance(reply, kind):
        raise Rejected(Status.CHEATED, "The submission wrote to the grader's channel.")
    return reply
