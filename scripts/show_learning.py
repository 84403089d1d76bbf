"""Shows that the rewards teach: `python -m scripts.show_learning [--env.KEY VALUE]`, from a checkout.

Small policies choose among prepared answers. `serve` samples them and scores their choices, the Atropos API batches the
groups, and this script is the trainer. Half of the policies are controls, whose groups have their scores shuffled.
Exits 1 unless the others end above both their start and the controls.
"""

import argparse
import asyncio
import itertools
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernelbench_env.env import KernelBenchEnv
from kernelbench_env.errors import KernelBenchEnvError
from kernelbench_env.examples import example_answers
from kernelbench_env.inference.tokenizer import byte_tokenizer
from kernelbench_env.settings import EnvSettings, ServerSettings, load_config, split_flags
from tests.support.atropos import AtroposApi
from tests.support.inference import Generated, LoopbackServer
from tests.support.serving import serving

GROUP_SIZE = 8
LEARNING_RATE = 1.0
WINDOW = 4
NO_CODE = "I cannot improve on this."


class Result(NamedTuple):
    """Mean rewards of the first and the last groups, over the policies; and each policy's at the end."""

    start: float
    end: float
    ends: list[float]


class Learner:
    """One softmax over the answers to each problem, trained by policy gradient on z-scored groups."""

    def __init__(self, answers: Mapping[str, Sequence[str]], seed: int, control: bool) -> None:
        self.control = control
        self.rewards: list[float] = []
        self._logits = {problem: np.zeros(len(texts)) for problem, texts in answers.items()}
        self._choosing, self._shuffling = np.random.default_rng(seed).spawn(2)

    def choose(self, problem: str) -> tuple[int, float]:
        chances = self._chances(problem)
        choice = self._choosing.choice(len(chances), p=chances)
        return int(choice), float(np.log(chances[choice]))

    def update(self, problem: str, choices: Sequence[int], scores: Sequence[float]) -> None:
        self.rewards.append(float(np.mean(scores)))
        if len(set(scores)) > 1:
            taught = self._shuffling.permutation(scores) if self.control else np.array(scores)
            advantages, chances = (taught - taught.mean()) / taught.std(), self._chances(problem)
            gradients = np.eye(len(chances))[list(choices)] - chances
            self._logits[problem] = self._logits[problem] + LEARNING_RATE * advantages @ gradients / len(choices)

    def _chances(self, problem: str) -> np.ndarray:
        weights = np.exp(self._logits[problem] - self._logits[problem].max())
        return weights / weights.sum()


async def learn(
    answers: Mapping[str, Sequence[str]], settings: Mapping[str, Any], learners: int, groups: int
) -> tuple[Result, Result]:
    """The results with real rewards, and with shuffled ones."""
    tokenizer = byte_tokenizer()
    policies = [Learner(answers, seed, control) for control in (False, True) for seed in range(learners)]
    in_turn = itertools.cycle(enumerate(policies))

    def generate(prompt: list[int], count: int, max_tokens: int) -> list[Generated]:
        if not (asked := re.search(r"Solve (\S+)\.", tokenizer.decode(prompt))):  # the start-up probe
            return [Generated([tokenizer.eos_token_id], [0.0], "stop")] * count
        number, policy = next(in_turn)
        outputs = []
        for choice, logprob in (policy.choose(asked[1]) for _ in range(count)):
            text = f"{answers[asked[1]][choice]}\n\nPolicy {number}, answer {choice}."
            tokens = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
            outputs.append(Generated(tokens, [logprob] + [0.0] * (len(tokens) - 1), "stop"))
        return outputs

    def train(group: dict[str, Any]) -> None:
        """From nothing but what the API delivers."""
        pattern = r"Solve (\S+)\..*Policy (\d+), answer (\d+)\."
        said = [re.findall(pattern, tokenizer.decode(tokens), re.DOTALL)[0] for tokens in group["tokens"]]
        problem, number, _ = said[0]
        if len((policy := policies[int(number)]).rewards) < groups:
            policy.update(problem, [int(choice) for _, _, choice in said], group["scores"])

    with AtroposApi() as api, LoopbackServer(tokenizer, generate) as server, tempfile.TemporaryDirectory() as prompts:
        Path(prompts, "task.jinja").write_text("Solve {{ problem.id }}.")
        api.register(batch_size=GROUP_SIZE * len(policies), num_steps=-1)
        fixed = {
            "problems": ",".join(answers),
            "eval_fraction": 0,
            "steps_per_eval": 0,
            "group_size": GROUP_SIZE,
            "max_batches_offpolicy": 1,
            "ensure_scores_are_not_same": False,  # or the means would leave out the groups of a settled policy
            "tokenizer_name": "bytes",
            "prompts": prompts,
            "rollout_server_url": api.url,
        }
        env = KernelBenchEnv(EnvSettings(**{**settings, **fixed}), [ServerSettings(base_url=server.url)])
        async with serving(env) as alive:
            while any(len(policy.rewards) < groups for policy in policies):
                for group in await asyncio.to_thread(api.next_batch, alive, 3600):
                    train(group)

    def result(control: bool) -> Result:
        rewards = np.array([policy.rewards for policy in policies if policy.control == control])
        return Result(rewards[:, :WINDOW].mean(), rewards[:, -WINDOW:].mean(), list(rewards[:, -WINDOW:].mean(1)))

    return result(False), result(True)


def main() -> int:
    flags, arguments = split_flags(sys.argv[1:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learners", type=int, default=6, help="policies with real rewards, and as many controls")
    parser.add_argument("--groups", type=int, default=40, help="groups that each policy trains on")
    args = parser.parse_args(arguments)
    if args.learners < 1 or args.groups < 2 * WINDOW:
        parser.error(f"it takes at least 1 learner and {2 * WINDOW} groups")
    try:
        env = load_config(None, {"env.devices": "cpu"} | flags).env
        language = env.language or ("cpp" if env.devices == "cpu" else "cuda")
        answers = {problem: [*texts, NO_CODE] for problem, texts in example_answers(language).items()}
        settings = env.model_dump() | {"language": language}
        real, shuffled = asyncio.run(learn(answers, settings, args.learners, args.groups))
    except KernelBenchEnvError as error:
        sys.exit(f"error: {error}")
    print(f"Mean reward of {args.learners} policies, over their first and last {WINDOW} of {args.groups} groups:")
    for name, result in (("real rewards", real), ("shuffled rewards", shuffled)):
        spread = f"{min(result.ends):.3f} to {max(result.ends):.3f}"
        print(f"  {name:<17} {result.start:.3f} -> {result.end:.3f}  (single policies end at {spread})")
    return 0 if real.end > max(real.start, shuffled.end) else 1


if __name__ == "__main__":
    sys.exit(main())
