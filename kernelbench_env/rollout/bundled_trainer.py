"""How far the trainer that `train` starts has come.

The API's step counts the batches that were taken, and a trainer can only take all that wait. The names of its
adapters, `step_N`, say how many steps the sampled weights have had.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from kernelbench_env.rollout.run import Run
from kernelbench_env.trainer.checkpoints import Checkpoints

_POLL_SECONDS = 0.5


@dataclass
class BundledTrainer:
    checkpoints: Checkpoints
    steps: int
    step: int
    """Of the newest adapter that vLLM is known to have."""
    supplied: bool = False
    """Whether it has taken its last batch."""

    @staticmethod
    def step_of(model: str) -> int:
        return int(numbered[1]) if (numbered := re.fullmatch(r"step_(\d+)", model)) else 0

    def corrected(self, status: dict[str, Any], groups_per_batch: int) -> dict[str, Any]:
        """The API's status, with the batches that wait in the trainer put back in the queue.

        Atropos would otherwise fill the queue again, and samples would be twice as old as `max_batches_offpolicy`.
        """
        self.supplied = status["current_step"] >= self.steps
        held = max(0, status["current_step"] - self.step - 1)
        return status | {"current_step": self.step, "queue_size": status["queue_size"] + held * groups_per_batch}

    async def follow(self, run: Run) -> None:
        """Reports each step once its adapter is sampled, up to the last."""
        while self.step < self.steps:
            await asyncio.sleep(_POLL_SECONDS)
            await run.servers[0].refresh()
            while self.step < self.step_of(run.policy.model):
                self.step = run.progress.done = self.step + 1
                run.monitor.report_training(self.step, self.checkpoints.record(self.step).figures)

    async def evaluations(self, run: Run, every: int) -> AsyncIterator[None]:
        """Yields whenever the newest adapter is due for one, as the last always is."""
        earlier = run.folder.earlier.evaluations if run.folder.earlier else []
        evaluated = earlier[-1].step if earlier else 0
        while evaluated < self.steps:
            if self.step // every > evaluated // every or self.step == self.steps:
                evaluated = self.step_of(run.policy.model)
                yield
            await asyncio.sleep(_POLL_SECONDS)
