"""Takes a batch of siblings through a plan. Nothing else calls a submission.

- For each call the judge draws once and runs the reference once. No later batch gets a draw: feedback could leak it.
- A runner is frozen between its calls, and sees a timed call's inputs only once its own clock has started.
- A sibling that fails leaves with its `failure` set, and the others go on.
"""

import contextlib
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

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
from kernelbench_env.judge.suite import Suite
from kernelbench_env.protocols import NATIVE
from kernelbench_env.verdict import Evidence, Series, Timing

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

    def seat(self, suite: Suite, jobs: Sequence[Job], plan: Plan) -> None:
        self._suite, self._plan, device = suite, plan, suite.device
        with self.stage("start"):
            seats = self._seats.fill(len(jobs), suite.buffer_bytes, suite.runner_bytes)
            self.siblings = [Sibling(job, suite, *seat) for job, seat in zip(jobs, seats, strict=False)]
            # The others load on the host's other cores, unless the judge's core is itself the device.
            for sibling in self.siblings[: 1 if device.is_gpu else None]:
                sibling.runner.pin(self._core)
            if plan.turns and suite.timed[-1].harness_ms is None:
                with self._spares.quiet():
                    for bench in suite.timed:
                        bench.harness_ms = self.siblings[0].rehearse(bench, self._lookout)

    def collect(self) -> None:
        plan = self._plan
        for build in self._suite.builds:
            build.reset()
        with self.stage("check"):
            for sibling in self._staying:
                with self._leaving(sibling):
                    sibling.begin_loading()
            self._spares.replenish(warm=len(self.siblings) == 1)
            drawn = [self._case(plan.checks[0])]  # while they load. Popped, as it may be gigabytes.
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
        if self._staying and plan.turns:
            with self.stage("time"), self._spares.quiet():
                self._lookout.shared_its_core()
                for call in plan.turns:
                    self._take_turns(call)
                for call in (call for call in plan.turns if call.kind == "profile"):
                    bench = self._suite.benches[call.workload]
                    if not all(sibling.tallies[bench].comparisons for sibling in self._staying):
                        self._take_turns(call)  # a serial profile did not suit one of them
                self._shared_core = self._lookout.shared_its_core()
        with self.stage("check"):
            for call in plan.last_traces:
                if owing := [sibling for sibling in self._staying if sibling.owes_new_values]:
                    self._check_side_by_side(call, [], owing)
            for sibling in self._staying if plan.last_traces else ():
                with self._leaving(sibling):
                    sibling.require_own_work()

    def evidence(self, sibling: Sibling, ceilings: Ceilings) -> tuple[Evidence, dict[str, Any]]:
        """Of one that has not failed. Also those of its verdict's fields that the profiles decide."""
        device, timings = self._suite.device, []
        distributions = {call.series: call.distribution for call in self._plan.turns}
        for tally in sibling.tallies.values():
            bench, series = tally.bench, []
            # What is named is that of the last workload, which is the largest.
            profiles, named = attribute(
                tally.comparisons, sibling.job, device.dtype.itemsize, device.is_gpu, ceilings.bytes_per_ms
            )
            for n, turns in sorted(tally.turns.items()):
                columns = dict(zip(Turn._fields, zip(*turns, strict=True), strict=True))
                series.append(Series(distribution=distributions[n], profile=profiles.get(n), **columns))
            least_ms = min(ceilings.limit_ms(bench.data_bytes), bench.alone_ms) * LEAST_SHARE_OF_LIMIT
            figures = {"harness_ms": bench.harness_ms or 0.0, "least_ms": least_ms * device.protocol.uses_limits}
            timings.append(Timing(sizes=to_jsonable_python(bench.reference.sizes), series=tuple(series), **figures))
        evidence = Evidence(
            gpu=device.is_gpu,
            timings=tuple(timings),
            untaken=len(sibling.untaken) / len(self._suite.benches),
            idle_ms=ceilings.idle_ms,
            looks=tuple(self._looks),
            shared_core=self._shared_core,
        )
        limit_ms = statistics.geometric_mean(bench.limit_ms(ceilings) for bench in self._suite.timed)
        return evidence, named | {"limit_ms": limit_ms}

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

    def _case(self, call: Planned) -> Case:
        return self._suite.benches[call.workload].case(call.distribution)

    def _check_side_by_side(self, call: Planned, drawn: list[Case], siblings: list[Sibling]) -> None:
        bench, case = self._suite.benches[call.workload], drawn.pop() if drawn else self._case(call)
        wrong = self._check(case, self._call_all(bench, case, call.kind, siblings))
        del case
        attempts = {}
        for sibling in wrong:
            with self._leaving(sibling):
                failure = sibling.failure
                assert isinstance(failure, Rejected)
                if sibling.values_differ:
                    failure.feedback += sibling.about_weights()
                if sibling.runner.launched and not sibling.wants_weights:
                    attempts[sibling] = failure
        if attempts and self._plan.last_traces:
            self._try_own_inputs(bench, attempts)
        for sibling in wrong:
            self._seats.dismiss(sibling.runner)

    def _try_own_inputs(self, bench: Bench, wrong: dict[Sibling, Rejected]) -> None:
        """One more call of wrong answers. It is traced, since the reward depends on whether each was a real attempt."""
        case = bench.case(NATIVE)
        for sibling, called in self._call_all(bench, case, "trace", list(wrong)).items():
            if sibling.values_differ and DESCRIPTIONS[NATIVE] not in (failure := wrong[sibling]).feedback:
                with contextlib.suppress(Rejected):
                    also = "also wrong" if sibling.is_wrong(case, called) else "right"
                    failure.feedback += f" It is {also} on {DESCRIPTIONS[NATIVE]}."
        bench.reference.forget(case)  # the others did not get it

    def _call_all(self, bench: Bench, case: Case, kind: Watch, siblings: list[Sibling]) -> dict[Sibling, Called]:
        orders, replies = {sibling: sibling.order(bench, case, kind) for sibling in siblings}, {}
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
        if not self._staying:
            return
        bench, replies = self._suite.timed[call.workload], {}
        self._looks.append(self._lookout.look())
        case = bench.case(call.distribution)
        reference_ms, prices = (bench.baseline_ms(case), None) if call.kind == "time" else (0.0, bench.profile(case))
        # In a new order each time, so that none always follows the same sibling.
        for sibling in random.SystemRandom().sample(self._staying, len(self._staying)):
            with self._leaving(sibling):
                order, tally = sibling.order(bench, case, call.kind), sibling.tallies[bench]
                called, round_ms, waited_ms = sibling.take_turn(case, order)
                sibling.note_work(order, called)
                replies[sibling] = called
                if prices is None or called.profile is None:
                    tally.turns[call.series].append(Turn(reference_ms, called.ms, round_ms, waited_ms))
                elif order.serial and not suits_serial(called.profile, tally.least_claim_ms):
                    tally.is_profiled_serially = False
                else:
                    tally.comparisons[call.series] = Comparison(*prices, called.profile)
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
