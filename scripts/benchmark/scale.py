"""How long a run with many problems takes to ask for its first group, and how much memory it uses.

The scorer is real, and a loopback server stands in for the model.
"""

import argparse
import resource
import tempfile
import time

import psutil

from kernelbench_env.config import ScoringSettings

DRAWS = 20_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--problems", default="generated/cpu/0-71999")
    parser.add_argument("--held-out", default="1,2,3")
    parser.add_argument("--seed", type=int, default=0)


async def run(arguments: argparse.Namespace, settings: ScoringSettings) -> None:
    # Here, since a scoring host need not have what these import.
    from kernelbench_env.inference.tokenizer import byte_tokenizer
    from kernelbench_env.rollout.curriculum import Curriculum
    from kernelbench_env.rollout.startup import open_run
    from kernelbench_env.runs.records import Outcome
    from kernelbench_env.settings import load_config
    from tests.support.inference import fake_vllm

    asked: list[tuple[float, float]] = []

    def answers(prompt: str) -> list[str]:
        if "ModelNew" not in prompt:
            return []
        asked.append((time.time() - psutil.Process().create_time(), time.process_time()))
        return ["No code."]

    with tempfile.TemporaryDirectory() as folder, fake_vllm(byte_tokenizer(), answers) as server:
        flags = {"openai.base_url": server.url, "env.run_dir": folder, "env.tokenizer_name": "bytes"}
        flags |= {f"env.{name}": str(getattr(arguments, name)) for name in ("problems", "dataset", "seed")}
        flags |= {"env.eval_problems": arguments.held_out, "env.devices": settings.devices}
        async with open_run(load_config(None, flags | {"env.cache_dir": str(settings.cache_dir)}), "process") as run:
            run.context.trainer_tokens = 32_768
            run.fit_budget()
            while not asked:
                await run.collect(run.draw())
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{len(run.train.problems)} training problems. Peak memory: {megabytes} MB.")
    print("First group asked for after {:.1f} s, with {:.1f} s of this process's CPU time.".format(*asked[0]))

    curriculum, outcomes, before = Curriculum(run.train.problems, 0, 0.1), [], time.process_time()
    for number in range(DRAWS):
        scores = {"scores": [0, number % 2], "zero_advantage": [False, False]}
        outcomes.append(Outcome(rollout="r", problem=curriculum.draw().id, **scores))
        curriculum.learn(outcomes[-1])
    resumed, drawn = Curriculum(run.train.problems, 0, 0.1), time.process_time()
    for outcome in outcomes:
        resumed.learn(outcome)
    resumed.draw()
    print(
        f"{DRAWS} draws: {drawn - before:.2f} s of CPU. Resuming the curriculum: {time.process_time() - drawn:.2f} s."
    )
