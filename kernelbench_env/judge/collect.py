"""Takes a batch of siblings through a plan. Nothing else calls a submission.

- For each call the judge draws once and runs the reference once. No later batch gets a draw: feedback could leak it.
- A runner is frozen between its calls, and sees a timed call's inputs only once its own clock has started.
- A sibling that fails leaves with its `failure` set, and the others go on.
"""

import contextlib
import random
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kernelbench_env.harness.gauges import Ceilings, Lookout
from kernelbench_env.harness.messages import Called, Note, Quiet, Ready, Reply, Watch
from kernelbench_env.judge.bench import Bench
from kernelbench_env.judge.inputs import DESCRIPTIONS
from kernelbench_env.judge.jobs import Job
from kernelbench_env.judge.own_speed import Comparison, attribute, suits_serial
from kernelbench_env.judge.plan import Plan, Planned
from kernelbench_env.judge.reference import Case
from kernelbench_env.judge.runners import BuildLost, BuildWanted, Disturbed, Rejected, await_any
from kernelbench_env.judge.seats import Seats
from kernelbench_env.judge.sibling import Sibling, Turn, expected
from kernelbench_env.judge.spares import Spares
from kernelbench_env.protocols import NATIVE
from kernelbench_env.verdict import Evidence, Series

FAILURES = (Rejected, Disturbed, BuildWanted, BuildLost)
# No call is paid as if it had moved its inputs and outputs at over four times the device's bandwidth.
LEAST_SHARE_OF_LIMIT = 0.25


class Batch:
    def __init__(self, spares: Spares, seats: Seats, lookout: Lookout, core: int) -> None:
        self._spares, self._seats, self._lookout, self._core = spares, seats, lookout, core
        self.siblings: list[Sibling] = []
        self.stages: defaultdict[str, float] = defaultdict(float)
        self._looks: list[float] = []
        self._shared_core = False

    def seat(self, bench: Bench, jobs: Sequence[Job]) -> None:
        self._bench, device = bench, bench.reference.device
        self._watches_work = device.protocol.needs_own_work
        with self.stage("start"):
            seats = self._seats.fill(len(jobs), bench.buffer_bytes, bench.runner_bytes)
            self.siblings = [Sibling(job, bench, *seat) for job, seat in zip(jobs, seats, strict=False)]
            # The others load on the host's other cores, unless the judge's core is itself the device.
            for sibling in self.siblings[: 1 if device.is_gpu else None]:
                sibling.runner.pin(self._core)
            if bench.harness_ms is None:
                with self._spares.quiet():
                    bench.harness_ms = self.siblings[0].rehearse()

    def collect(self, plan: Plan) -> None:
        self._bench.reference.reset()
        with self.stage("check"):
            for sibling in self._staying:
                with self._leaving(sibling):
                    sibling.begin_loading()
            self._spares.replenish(warm=len(self.siblings) == 1)
            drawn = [self._bench.case(plan.checks[0])]  # while they load. Popped, as it may be gigabytes.
            for sibling, reply in self._await_all(self._staying).items():
                with self._leaving(sibling):
                    expected(Ready, reply)
            for call in plan.checks:
                if self._staying:
                    self._check_side_by_side(call, drawn, self._staying)
            for sibling in self._staying:
                with self._leaving(sibling):
                    sibling.runner.pin(self._core)
                    if sibling.own_work == 0:  # which no later call can raise
                        sibling.require_own_work()
        if self._staying:
            with self.stage("time"), self._spares.quiet():
                self._lookout.shared_its_core()
                for call in plan.turns:
                    if self._staying:
                        self._take_turns(call)
                self._shared_core = self._lookout.shared_its_core()
        if self._watches_work:
            with self.stage("check"):
                if owing := [sibling for sibling in self._staying if sibling.owes_new_values]:
                    self._check_side_by_side(plan.last_trace, [], owing)
                for sibling in self._staying:
                    with self._leaving(sibling):
                        sibling.require_own_work()

    def evidence(self, sibling: Sibling, ceilings: Ceilings) -> tuple[Evidence, dict[str, Any]]:
        """Of one that has not failed. Also those of its verdict's fields that the profiles decide."""
        bench, device = self._bench, self._bench.reference.device
        profiles, named = attribute(
            sibling.comparisons, sibling.job, device.dtype.itemsize, device.is_gpu, ceilings.bytes_per_ms
        )
        series = []
        for n, turns in sorted(sibling.turns.items()):
            columns = dict(zip(Turn._fields, zip(*turns, strict=True), strict=True))
            distribution = bench.distributions[n % len(bench.distributions)]
            series.append(Series(distribution=distribution, profile=profiles.get(n), **columns))
        least_ms = min(ceilings.limit_ms(bench.data_bytes), bench.alone_ms) * LEAST_SHARE_OF_LIMIT
        evidence = Evidence(
            gpu=device.is_gpu,
            series=tuple(series),
            idle_ms=ceilings.idle_ms,
            harness_ms=bench.harness_ms or 0.0,
            least_ms=least_ms * device.protocol.uses_limits,
            looks=tuple(self._looks),
            shared_core=self._shared_core,
        )
        return evidence, named | {"limit_ms": bench.limit_ms(ceilings)}

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.stages[name] += time.monotonic() - started

    @property
    def _staying(self) -> list[Sibling]:
        return [sibling for sibling in self.siblings if sibling.failure is None]

    @contextlib.contextmanager
    def _leaving(self, sibling: Sibling, dismissed: bool = True) -> Iterator[None]:
        try:
            yield
        except FAILURES as failure:
            failure.__context__ = failure.__cause__ = None  # the frames of a failed call hold its gigabytes
            sibling.failure = sibling.failure or failure.with_traceback(None)
            if dismissed:
                self._seats.dismiss(sibling.runner)

    def _check_side_by_side(self, call: Planned, drawn: list[Case | None], siblings: list[Sibling]) -> None:
        if case := drawn.pop() if drawn else self._bench.case(call):
            wrong = self._check(case, self._call_all(case, call.kind, siblings))
            del case
            if call.sizes:
                shown = ", ".join(f"{name} = {value}" for name, value in call.sizes.items())
                for failure in (each.failure for each in siblings if isinstance(each.failure, Rejected)):
                    failure.feedback = f"It is right at the stated sizes, but not with {shown}. {failure.feedback}"
            elif launching := [sibling for sibling in wrong if sibling.runner.launched and self._watches_work]:
                self._try_own_inputs(launching)
            for sibling in wrong:
                self._seats.dismiss(sibling.runner)

    def _try_own_inputs(self, wrong: list[Sibling]) -> None:
        """One more call of wrong answers. It is traced, since the reward depends on whether each was a real attempt."""
        case = self._bench.finite_case(NATIVE)
        for sibling, called in self._call_all(case, "trace", wrong).items():
            failure = sibling.failure
            assert isinstance(failure, Rejected)
            if " differs on " in failure.feedback and DESCRIPTIONS[NATIVE] not in failure.feedback:
                with contextlib.suppress(Rejected):
                    mismatch = sibling.checker.mismatch(sibling.outputs(case, called), case, explained=False)
                    failure.feedback += f" It is {'also wrong' if mismatch else 'right'} on {DESCRIPTIONS[NATIVE]}."
        self._bench.reference.forget(case)  # the others did not get it

    def _call_all(self, case: Case, kind: Watch, siblings: list[Sibling]) -> dict[Sibling, Called]:
        orders, replies = {sibling: sibling.order(case, kind) for sibling in siblings}, {}
        for sibling, order in orders.items():
            sibling.begin_call(case, order)
        for sibling, reply in self._await_all(siblings).items():
            with self._leaving(sibling):
                sibling.note_work(orders[sibling], called := expected(Called, reply))
                replies[sibling] = called
        return replies

    def _await_all(self, siblings: Iterable[Sibling]) -> dict[Sibling, Reply]:
        """Freezes each as it answers. Those that stop to tune a kernel finish one by one, on a quiet device."""
        waiting, replies = list(siblings), dict[Sibling, Reply]()
        for sibling in waiting:
            sibling.runner.resume()
        while waiting:
            await_any([sibling.runner for sibling in waiting])
            for sibling in list(waiting):
                waiting.remove(sibling)
                with self._leaving(sibling):
                    if (reply := sibling.runner.poll()) is None:
                        waiting.append(sibling)
                    else:
                        sibling.runner.freeze()
                        replies[sibling] = reply
        if tuning := [sibling for sibling, reply in replies.items() if isinstance(reply, Note)]:
            with self._spares.quiet():
                for sibling in tuning:
                    del replies[sibling]
                    with self._leaving(sibling):
                        sibling.runner.send(Quiet())
                        sibling.runner.resume()
                        replies[sibling] = sibling.runner.reply()
                        sibling.runner.freeze()
        return replies

    def _take_turns(self, call: Planned) -> None:
        bench, replies = self._bench, {}
        self._looks.append(self._lookout.look())
        case = bench.finite_case(call.distribution)
        reference_ms, prices = (bench.baseline_ms(case), None) if call.kind == "time" else (0.0, bench.profile(case))
        # In a new order each time, so that none always follows the same sibling.
        for sibling in random.SystemRandom().sample(self._staying, len(self._staying)):
            with self._leaving(sibling):
                order = sibling.order(case, call.kind)
                called, round_ms, waited_ms = sibling.take_turn(case, order)
                sibling.note_work(order, called)
                replies[sibling] = called
                if prices is None or called.profile is None:
                    sibling.turns[call.series].append(Turn(reference_ms, called.ms, round_ms, waited_ms))
                elif order.serial and not suits_serial(called.profile, sibling.least_claim_ms):
                    sibling.is_profiled_serially = False  # the other series' profiles will do
                else:
                    sibling.comparisons[call.series] = Comparison(*prices, called.profile)
        for sibling in self._check(case, replies):
            self._seats.dismiss(sibling.runner)

    def _check(self, case: Case, replies: dict[Sibling, Called]) -> list[Sibling]:
        """Gives those that are wrong, whose runners are still there."""
        for sibling in replies:
            with self._leaving(sibling, dismissed=False):
                sibling.check_inputs(case)
        for sibling in (each for each in replies if each.failure is None):
            with self._leaving(sibling, dismissed=False):
                sibling.check_output(case, replies[sibling])
        return [sibling for sibling in replies if sibling.failure]
