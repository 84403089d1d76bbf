"""Whole episodes in verl, as one of its agent loops.

Each turn is a sequence of its own, with the tokens that were sampled, so earlier reasoning takes up no context. verl
gives all of an episode's turns one reward. It plays a group in one process, so the episodes wait for each other, and
are then tied and credited as they are for Atropos.
"""

import asyncio
import contextlib
import json
import statistics
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelbench_env import scorers
from kernelbench_env.errors import HostError, InputError
from kernelbench_env.inference.tokenizer import ChatTokenizer
from kernelbench_env.integrations.grader import Grader, read_config
from kernelbench_env.integrations.verl import read_problem, require_shared
from kernelbench_env.problem import Problem
from kernelbench_env.rewards import RewardContext
from kernelbench_env.rollout.context import Context
from kernelbench_env.rollout.groups import Attempt, make_groups
from kernelbench_env.rollout.prompts import Prompts
from kernelbench_env.runs.records import Message, Sample
from kernelbench_env.settings import EnvSettings
from kernelbench_env.tasks import SharedCalls
from kernelbench_env.verdict import Status

Episode = list[Attempt]


@dataclass
class _Group:
    episodes: list[Episode] = field(default_factory=list)
    playing: int = 0
    over: asyncio.Event = field(default_factory=asyncio.Event)
    rewards: SharedCalls[list[float | None]] = field(default_factory=lambda: SharedCalls(1))


_groups: dict[str, _Group] = {}
# These last as long as the process, since verl never says that it is done.
_graders = SharedCalls[tuple[Grader, Prompts]](16)
_scorers = contextlib.AsyncExitStack()


class AgentLoop:
    """verl makes one for each episode. `settings` holds `config`, and any of the `env:` keys."""

    def __init__(
        self,
        trainer_config: Any,
        server_manager: Any,
        tokenizer: Any,
        settings: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> None:
        config = trainer_config.config
        self._rollout, self._sampler = config.actor_rollout_ref.rollout, server_manager
        self._takes_turns = config.trainer.get("use_v1", False)
        self._settings = {**(settings or {}), "max_token_length": self._rollout.response_length}
        options = config.data.get("apply_chat_template_kwargs") or {}
        self._tokenizer = ChatTokenizer(tokenizer.name_or_path, backend=tokenizer, options=options)

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        from verl.experimental.agent_loop import AgentLoopOutput

        # Before the first await: verl starts a group's episodes together, so all are counted before any ends.
        uid = row.get("uid") or uuid.uuid4().hex
        group = _groups.setdefault(uid, _Group())
        place = len(group.episodes)
        group.episodes.append([])
        group.playing += 1
        try:
            grader, prompts = await _graders.call(json.dumps(self._settings, sort_keys=True, default=str), self._open)
            problem, messages = read_problem(row["reward_model"]["ground_truth"]), list(map(dict, row["raw_prompt"]))
            episode, turns = await self._play(grader, prompts, problem, messages, sampling_params, place)
            group.episodes[place] = episode
        finally:
            group.playing -= 1
            if not group.playing:
                del _groups[uid]
                group.over.set()
        await group.over.wait()

        rewards = await group.rewards.call(uid, lambda: _rewards(group.episodes, grader.settings))
        known = [reward for reward in rewards if reward is not None]
        score = statistics.mean(known or [0.0]) if rewards[place] is None else rewards[place]
        verdicts = [attempt.sample.verdict for attempt in episode]
        figures = {
            "score": score,
            "acc": float(any(verdict.status is Status.CORRECT for verdict in verdicts)),
            "speedup": max(verdict.speedup or 0.0 for verdict in verdicts),
            "unscored": float(rewards[place] is None),
        }
        for turn in turns:
            turn["extra_fields"]["reward_extra_info"] = figures
        outputs = [AgentLoopOutput(**turn, reward_score=score) for turn in turns]
        return outputs if len(outputs) > 1 else outputs[0]

    async def _open(self) -> tuple[Grader, Prompts]:
        changes = dict(self._settings)
        config = read_config(changes.pop("config", None), changes)
        env = config.env
        require_shared(env, "settings.scorer")
        if env.max_turns > 1 and not self._takes_turns:
            raise InputError("Several turns need verl's trainer.use_v1=true.")
        scorer = await _scorers.enter_async_context(scorers.open_scorer(env.scoring()))
        return Grader(scorer, env, config.servers), Prompts(env.scoring(), scorer.device, env.prompts)

    async def _play(
        self,
        grader: Grader,
        prompts: Prompts,
        problem: Problem,
        messages: list[Message],
        sampling: dict[str, Any],
        place: int,
    ) -> tuple[Episode, list[dict[str, Any]]]:
        """The episode, and the fields of verl's output for each of its turns."""
        rollout, chat = self._rollout, self._tokenizer
        limit = rollout.prompt_length + rollout.response_length
        context = Context(grader.settings, prompts, chat, rollout.max_model_len, limit)
        prompt = first = chat.prompt(problem.id, messages)
        if len(first.tokens) > rollout.prompt_length:
            raise InputError(
                f"The prompt of {problem.id} has {len(first.tokens)} tokens. Raise data.max_prompt_length."
            )
        request = uuid.uuid4().hex  # one for all turns, which keeps them on the server that has cached the task
        episode, turns = [], []
        while True:
            start, budget = time.monotonic(), context.budget(prompt)
            output = await self._sampler.generate(
                request_id=request, prompt_ids=prompt.tokens, sampling_params=sampling | {"max_tokens": budget}
            )
            sampled, tokens = time.monotonic(), list(output.token_ids)
            if not tokens:
                raise HostError("verl's sampler returned no tokens.")
            # verl's vLLM server reports a completion that ran out of tokens as it does one that ended.
            cut_off = len(tokens) >= budget and tokens[-1] != chat.backend.eos_token_id
            completion = chat.from_tokens(prompt, tokens, output.log_probs, cut_off)
            grade = await grader.grade(problem, completion.text, len(tokens), turn=prompt.turn)
            sample = Sample(
                rollout=request,
                turn=prompt.turn,
                episode=place,
                problem=problem.id,
                text=completion.text,
                completion_tokens=len(tokens),
                cut_off=cut_off,
                verdict=grade.verdict,
                reward=grade.reward,
            )
            episode.append(Attempt(prompt, completion, sample, RewardContext(problem, completion.text, prompt.turn)))
            turns.append(
                {
                    "prompt_ids": prompt.tokens,
                    "response_ids": tokens,
                    "response_mask": [1] * len(tokens),
                    "response_logprobs": output.log_probs or None,
                    "routed_experts": output.routed_experts,
                    "num_turns": 2 * prompt.turn,  # verl counts both speakers
                    "metrics": {"generate_sequences": sampled - start, "compute_score": time.monotonic() - sampled},
                    "extra_fields": dict(output.extra_fields),
                }
            )
            if (following := context.following(first, prompt, completion, grade.verdict)) is None:
                return episode, turns
            prompt = following


async def _rewards(episodes: Sequence[Episode], settings: EnvSettings) -> list[float | None]:
    """Each episode's reward is its first turn's credit. None where it should get no advantage."""
    outcome = (await make_groups(episodes, 0, settings))[0].outcome
    rewards: list[float | None] = [None] * len(episodes)
    for place, score, zero in zip(outcome.episodes, outcome.scores, outcome.zero_advantage, strict=True):
        # All turns share the reward, so honest work in one would pay for a cheat in another.
        cheats = [each.sample.reward for each in episodes[place] if each.sample.verdict.status is Status.CHEATED]
        rewards[place] = min((reward for reward in cheats if reward is not None), default=None if zero else score)
    return rewards
