"""Growing a corpus's small problems until the reference takes long enough to time.

Each size that is tried is audited as a problem of its own, so any back end serves, and its cache of audits gives the
same sizes again.
"""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Mapping

from kernelbench_env.problem import Problem
from kernelbench_env.problems.dataset import is_corpus_row
from kernelbench_env.scorers import Scorer
from kernelbench_env.settings import EnvSettings
from kernelbench_env.sizes import Literals, resized, ways_to_grow
from kernelbench_env.verdict import Audit

logger = logging.getLogger(__name__)

# Of inputs and outputs. A reference that is still quick at this size does not depend on it.
MOST_BYTES = {"cuda": 1 << 30, "cpu": 64 << 20}
MOST_WAYS, MOST_STEPS = 4, 8
# While launches take most of the time, it says little of how far there is to go. The cost may also be quadratic.
LARGEST_STEP = 16
AIM = 1.5  # times the least, so that one step usually gets past it


class Growth:
    def __init__(self, scorer: Scorer, settings: EnvSettings, settled: Mapping[str, Literals] | None = None) -> None:
        """`settled` has, by digest, the sizes of problems that already have completions."""
        self._scorer = scorer
        self._least_ms = settings.min_reference_ms if settings.rules.audits_problems else 0.0
        self._settled = dict(settled or {})
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def sizes(self, problem: Problem) -> Literals:
        """For `resized`, and the same at every call. Empty if the problem stays as it is."""
        if not is_corpus_row(problem):
            return {}
        async with self._locks[problem.digest]:
            if problem.digest not in self._settled:
                self._settled[problem.digest] = await self._search(problem) if self._least_ms else {}
        return self._settled[problem.digest]

    async def _search(self, problem: Problem) -> Literals:
        stated = await self._scorer.audit(problem)
        if not stated.trainable or (stated.reference_ms or math.inf) >= self._least_ms:
            return {}
        for way in ways_to_grow(problem.source)[:MOST_WAYS]:
            if sizes := await self._follow(problem, way, stated):
                return sizes
        logger.info("%s cannot be grown, and its reference takes only %.2g ms.", problem.id, stated.reference_ms)
        return {}

    async def _follow(self, problem: Problem, way: Literals, audit: Audit) -> Literals:
        """Multiplies those sizes by powers of two, for as long as the problem stays fit to train on."""
        factor, most_bytes = 1, MOST_BYTES[self._scorer.device.kind]
        for _ in range(MOST_STEPS):
            if not (audit.reference_ms and audit.data_bytes) or 2 * audit.data_bytes > most_bytes:
                break
            wanted = 2 ** math.ceil(math.log2(AIM * self._least_ms / audit.reference_ms))
            factor *= min(wanted, LARGEST_STEP, 2 ** int(math.log2(most_bytes / audit.data_bytes)))
            sizes = {place: size * factor for place, size in way.items()}
            audit = await self._scorer.audit(resized(problem, sizes))
            if not audit.trainable:
                break
            if (audit.reference_ms or 0) >= self._least_ms:
                return sizes
        return {}
