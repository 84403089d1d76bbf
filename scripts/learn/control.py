"""The command line of an environment that teaches nothing: it deals out the real run's scores at random.

Shuffling its own scores would stall. They soon ruin the model, and then all are equal, and no group is kept.
"""

import functools
import random
from pathlib import Path
from typing import Any

from kernelbench_env.env import KernelBenchEnv
from kernelbench_env.problem import Problem
from kernelbench_env.runs.records import Outcome
from kernelbench_env.runs.state import read_records


class Shuffled(KernelBenchEnv):
    @functools.cached_property
    def _real_scores(self) -> list[list[float]]:
        """Of the groups that the real run, in the folders beside this one, trained on."""
        files = Path(str(self.config.run_dir)).parent.glob("rl-from-*/outcomes.jsonl")
        return [each.scores for file in files for each, _ in read_records(file, Outcome) if not each.dropped]

    async def collect_trajectories(self, item: Problem) -> tuple[list[dict[str, Any]] | None, list[Problem]]:
        groups, backlog = await super().collect_trajectories(item)
        for group in groups or []:
            group["scores"] = random.sample(random.choice(self._real_scores), len(group["scores"]))
        return groups, backlog


if __name__ == "__main__":
    Shuffled.cli()
