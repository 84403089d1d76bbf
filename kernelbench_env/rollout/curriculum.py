"""Which problems a run draws, and in what order.

Each rollout moves its problem along by one over its weight, and the problem that is furthest behind comes next. So a
problem's share of the draws follows its weight, and no problem is ever starved. Apart from the rollouts in flight, the
state is a function of the outcomes alone: a resumed run gets it back by passing them to `learn` again.
"""

import asyncio
import heapq
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Container, Sequence

from kernelbench_env.errors import InputError
from kernelbench_env.problem import Problem
from kernelbench_env.problems.split import rank
from kernelbench_env.runs.records import DropCause, Outcome
from kernelbench_env.scorers import Scorer
from kernelbench_env.verdict import Audit

_NEWEST_GROUP_SHARE = 0.3


class Curriculum:
    def __init__(self, problems: Sequence[Problem], seed: int, least_weight: float = 1.0) -> None:
        """A `least_weight` of 1 draws every problem once per epoch, in an order that the seed and the epoch fix."""
        self._problems = {problem.id: problem for problem in problems}
        # A problem that has moved is queued again before the next draw. Its old entry is discarded when it comes up.
        self._queue: list[tuple[float, float, str]] = []
        self._moved = set(self._problems)
        self._seed = seed
        self._least_weight = least_weight
        self._signal_rates: dict[str, float] = {}
        self._positions: defaultdict[str, float] = defaultdict(float)
        self._finished: Counter[str] = Counter()
        self._in_flight: Counter[str] = Counter()
        self._numbers: defaultdict[str, set[int]] = defaultdict(set)

    def weight(self, problem_id: str) -> float:
        """A moving average of how often its groups gave a signal. It starts at 1, so everything gets tried."""
        return max(self._least_weight, self._signal_rates.get(problem_id, 1.0))

    def finished(self, problem_id: str) -> int:
        return self._finished[problem_id]

    def draw(self, left_out: Container[str] = ()) -> Problem:
        """At least one problem must be left. One that is left out stays so."""
        for moved in self._moved:
            if moved in self._problems:
                place = self._place(moved)
                heapq.heappush(self._queue, (place, rank(moved, self._seed * 1_000_003 + int(place)), moved))
        self._moved.clear()
        while True:
            place, _, problem_id = heapq.heappop(self._queue)
            if place == self._place(problem_id) and problem_id not in left_out:
                self._in_flight[problem_id] += 1
                self._moved.add(problem_id)
                return self._problems[problem_id]

    def _place(self, problem_id: str) -> float:
        return self._positions[problem_id] + self._in_flight[problem_id] / self.weight(problem_id)

    def number(self, problem_id: str) -> int:
        """Names a new rollout of the problem. An interrupted one's number is used again, so a replay skips nothing."""
        taken = self._numbers[problem_id]
        number = next(n for n in itertools.count() if n not in taken)
        taken.add(number)
        return number

    def release(self, problem_id: str) -> None:
        """One of the problem's draws is no longer in flight."""
        self._in_flight[problem_id] = max(0, self._in_flight[problem_id] - 1)
        self._moved.add(problem_id)

    def postpone(self, problem_id: str, number: int) -> None:
        """A rollout that could not begin. Its problem waits its turn again."""
        self._numbers[problem_id].discard(number)
        self.release(problem_id)
        self._positions[problem_id] += 1 / self.weight(problem_id)

    def learn(self, outcome: Outcome) -> None:
        problem = outcome.problem
        if outcome.extra:
            return
        if outcome.dropped is DropCause.CANCELLED:  # it stays in flight, since Atropos takes it up again
            self._numbers[problem].discard(outcome.draw)
            return
        if outcome.signal is not None:
            rate = self._signal_rates.get(problem, 1.0)
            self._signal_rates[problem] = rate + _NEWEST_GROUP_SHARE * (outcome.signal - rate)
            self._moved.add(problem)
        if outcome.turn == 1:
            self._numbers[problem].add(outcome.draw)
            self._finished[problem] += 1
            self.release(problem)
            self._positions[problem] += 1 / self.weight(problem)


logger = logging.getLogger(__name__)

_REASONS_SHOWN = 5


class Audits:
    """Each problem's audit, kept by its source: two problems may share an id."""

    def __init__(self, auditor: Scorer | None) -> None:
        self._auditor = auditor
        self._known: dict[str, Audit] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def of(self, problem: Problem) -> Audit:
        """One that the host failed to finish is not `trainable`, and is tried again at the next call."""
        if not self._auditor:
            return Audit(trainable=True)
        async with self._locks[digest := problem.digest]:
            if digest not in self._known:
                audit = await self._auditor.audit(problem)
                if not audit.conclusive:
                    logger.warning("Skipping %s for now: %s", problem.id, audit.reason)
                    return audit
                if not audit.trainable:
                    logger.warning("Leaving out %s: %s", problem.id, audit.reason)
                self._known[digest] = audit
        return self._known[digest]


class ProblemPool:
    """The problems that a run draws from, less those found unfit. Within it, each has an id of its own."""

    def __init__(self, problems: Sequence[Problem], auditor: Scorer | None) -> None:
        self.problems = list(problems)
        self.left_out: dict[str, str] = {}
        self.unaudited: dict[str, str] = {}
        """Those whose latest audit the host failed to finish, and why. They are audited again when next drawn."""
        self._audits = Audits(auditor)

    def usable(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.id not in self.left_out]

    async def admits(self, problem: Problem) -> bool:
        """Audits a problem when it is first drawn, so that a run does not begin by waiting for all of them."""
        if problem.id in self.left_out:
            return False
        audit = await self._audits.of(problem)
        self.unaudited.pop(problem.id, None)
        if not audit.trainable:
            (self.left_out if audit.conclusive else self.unaudited)[problem.id] = audit.reason
        return audit.trainable

    def reasons(self) -> dict[str, str]:
        """Why `admits` has refused each problem that it has."""
        return self.unaudited | self.left_out

    def leave_out(self, problem: Problem, reason: str) -> None:
        self.left_out[problem.id] = reason
        logger.warning("Leaving out %s: %s", problem.id, reason)

    def require_any(self) -> None:
        if len(self.left_out) >= len(self.problems):
            reasons = [f"  {problem}: {reason}" for problem, reason in self.left_out.items()][:_REASONS_SHOWN]
            raise InputError("\n".join([f"No problem is left of the {len(self.problems)} selected:", *reasons]))
