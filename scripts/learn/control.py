"""The command line of an environment that teaches nothing: each group's scores are dealt out at random."""

import random
from typing import Any

from kernelbench_env.env import KernelBenchEnv
from kernelbench_env.problem import Problem


class Shuffled(KernelBenchEnv):
    async def collect_trajectories(self, item: Problem) -> tuple[list[dict[str, Any]] | None, list[Problem]]:
        groups, backlog = await super().collect_trajectories(item)
        for group in groups or []:
            random.shuffle(group["scores"])
        return groups, backlog


if __name__ == "__main__":
    Shuffled.cli()
