"""How far the trainer that `train` starts has come.

The API's step counts the batches that were taken, and this trainer takes all that wait before it trains on any. Only
the names of its adapters, `step_N` and then `final`, say how many steps the sampled weights have had.
"""

import asyncio
import logging
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass

from kernelbench_env.inference.servers import InferenceServer

logger = logging.getLogger(__name__)

_FINAL = "final"
_POLL_SECONDS = 1.0


@dataclass
class BundledTrainer:
    steps: int
    ended: bool = False

    def step_of(self, model: str) -> int:
        if numbered := re.fullmatch(r"step_(\d+)", model):
            return int(numbered[1])
        return self.steps if model == _FINAL else 0

    async def evaluations(self, server: InferenceServer, every: int) -> AsyncIterator[None]:
        """Yields whenever the server's newest adapter is due for one, and last when the trainer has ended."""
        evaluated = 0
        while not self.ended:
            await server.refresh()
            step = self.step_of(server.models.newest)
            if step // every > evaluated // every and step < self.steps:  # the last step's weights are `final`
                evaluated = step
                yield
            await asyncio.sleep(_POLL_SECONDS)
        await server.refresh()
        if server.models.newest != _FINAL:
            logger.warning("vLLM is not sampling the final adapter, so %s is evaluated.", server.models.newest)
        yield
