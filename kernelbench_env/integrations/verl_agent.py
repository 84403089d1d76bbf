"""Whole episodes in verl, as one of its agent loops.

Each reply is a sequence of its own, with the tokens that were sampled, so earlier reasoning takes up no context. verl
gives all of an episode's replies one reward. It plays a group in one process, so the episodes wait for each other, and
are then tied and credited as they are for Atropos.
"""

import asyncio
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelbench_env.errors import InputError
from kernelbench_env.inference.tokenizer import ChatTokenizer
from kernelbench_env.integrations.workers import read_problem, worker_grader
from kernelbench_env.rollout.credit import episode_rewards, filled
from kernelbench_env.rollout.episode import Episode, Turn, figures
from kernelbench_env.system.tasks import SharedCalls


@dataclass
class _Group:
    episodes: list[list[Turn]] = field(default_factory=list)
    playing: int = 0
    over: asyncio.Event = field(default_factory=asyncio.Event)
    rewards: SharedCalls[list[float | None]] = field(default_factory=lambda: SharedCalls(1))


_groups: dict[str, _Group] = {}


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
        self._tokenizer = ChatTokenizer.of(tokenizer, **config.data.get("apply_chat_template_kwargs") or {})

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        from verl.experimental.agent_loop import AgentLoopOutput

        # Before the first await: verl starts a group's episodes together, so all are counted before any ends.
        uid = row.get("uid") or uuid.uuid4().hex
        group = _groups.setdefault(uid, _Group())
        place = len(group.episodes)
        group.episodes.append([])
        group.playing += 1
        try:
            grader, rollout = await worker_grader(self._settings, "settings.scorer"), self._rollout
            if (grader.settings.max_turns > 1 or grader.settings.tools) and not self._takes_turns:
                raise InputError("Several turns, and tools, need verl's trainer.use_v1=true.")
            problem = read_problem(row["reward_model"]["ground_truth"])
            limit = min(filter(None, (rollout.max_model_len, rollout.prompt_length + rollout.response_length)))
            episode = grader.episode(problem, self._tokenizer, messages=row["raw_prompt"], context_tokens=limit)
            if (length := len(episode.prompt.tokens)) > rollout.prompt_length:
                raise InputError(f"The prompt of {problem.id} has {length} tokens. Raise data.max_prompt_length.")
            turns = await self._play(episode, sampling_params)
            group.episodes[place] = episode.turns
        finally:
            group.playing -= 1
            if not group.playing:
                del _groups[uid]
                group.over.set()
        await group.over.wait()

        rewards = await group.rewards.call(uid, lambda: episode_rewards(group.episodes, grader.settings))
        score = filled(rewards)[place]
        logged = {"score": score, **figures(episode.turns), "unscored": float(rewards[place] is None)}
        for turn in turns:
            turn["extra_fields"]["reward_extra_info"] = logged
        outputs = [AgentLoopOutput(**turn, reward_score=score) for turn in turns]
        return outputs if len(outputs) > 1 else outputs[0]

    async def _play(self, episode: Episode, sampling: dict[str, Any]) -> list[dict[str, Any]]:
        """The fields of verl's output for each reply."""
        request = uuid.uuid4().hex  # one for all turns, which keeps them on the server that has cached the task
        turns: list[dict[str, Any]] = []
        while not episode.done:
            start, prompt = time.monotonic(), episode.prompt
            output = await self._sampler.generate(
                request_id=request,
                prompt_ids=prompt.tokens,
                sampling_params=sampling | {"max_tokens": episode.max_tokens},
            )
            sampled, aborted = time.monotonic(), output.stop_reason in ("abort", "aborted")
            own = [] if aborted else output.token_ids
            await episode.step_tokens(own, output.log_probs)
            # verl puts the reward on a response's last token, so it needs one even where none was sampled.
            tokens = list(output.token_ids) or prompt.tokens[-1:]
            turns.append(
                {
                    "prompt_ids": prompt.tokens,
                    "response_ids": tokens,
                    "response_mask": [int(len(own) > 0)] * len(tokens),
                    "response_logprobs": output.log_probs
                    or ([0.0] * len(tokens) if sampling.get("logprobs") else None),
                    "routed_experts": output.routed_experts,
                    "num_turns": 2 * (len(turns) + 1),  # verl counts both speakers
                    "metrics": {"generate_sequences": sampled - start, "compute_score": time.monotonic() - sampled},
                    "extra_fields": dict(output.extra_fields),
                }
            )
        return turns
