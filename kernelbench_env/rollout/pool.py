"""The problems that a run draws from, less those found unfit."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence

from kernelbench_env.errors import InputError
from kernelbench_env.problem import Problem
from kernelbench_env.scorers import Scorer

logger = logging.getLogger(__name__)

_REASONS_SHOWN = 5


class ProblemPool:
    def __init__(self, problems: Sequence[Problem], auditor: Scorer | None) -> None:
        self.problems = list(problems)
        self.left_out: dict[str, str] = {}
        self._auditor = auditor
        self._audited: set[str] = set()
        self._audit_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def usable(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.id not in self.left_out]

    async def admits(self, problem: Problem) -> bool:
        """Audits a problem when it is first drawn, so that a run does not begin by waiting for all of them."""
        async with self._audit_locks[problem.id]:
            if self._auditor and problem.id not in self._audited and problem.id not in self.left_out:
                audit = await self._auditor.audit(problem)
                self._audited.add(problem.id)
                if not audit.trainable:
                    self.leave_out(problem, audit.reason)
        return problem.id not in self.left_out

    def leave_out(self, problem: Problem, reason: str) -> None:
        self.left_out[problem.id] = reason
        logger.warning("Leaving out %s: %s", problem.id, reason)

    def require_any(self) -> None:
        if len(self.left_out) >= len(self.problems):
            reasons = [f"  {problem}: {reason}" for problem, reason in self.left_out.items()][:_REASONS_SHOWN]
            raise InputError("\n".join([f"No problem is left of the {len(self.problems)} selected:", *reasons]))
