"""A dataset and a reward for TRL's GRPOTrainer and RLOOTrainer, and whole episodes for the first."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from datasets import Dataset

from kernelbench_env.errors import InputError
from kernelbench_env.inference.policy import Prompt
from kernelbench_env.inference.tokenizer import ChatTokenizer
from kernelbench_env.integrations.grader import BlockingGrader
from kernelbench_env.integrations.replies import reply_text
from kernelbench_env.rollout.credit import filled
from kernelbench_env.rollout.episode import Episode
from kernelbench_env.runs.tool_calls import Message
from kernelbench_env.submission import opened_reasoning
from kernelbench_env.verdict import Status


def make_dataset(grader: BlockingGrader, held_out: bool = False) -> Dataset:
    """A `prompt` and a `problem` for each problem that passes the audit."""
    return Dataset.from_list([{"prompt": grader.messages(p), "problem": p.id} for p in grader.problems(held_out)])


def make_rollout(grader: BlockingGrader, *datasets: Dataset) -> Callable[[list[list[Message]], Any], dict[str, Any]]:
    """The function for `rollout_func`. It plays each episode as one sequence, in which the feedback is masked.

    TRL gives it only prompts, so it needs the `datasets` that they come from.
    """
    problems: dict[tuple[str, ...], str] = {}
    for row in itertools.chain(*datasets):
        if (other := problems.setdefault(_key(row["prompt"]), row["problem"])) != row["problem"]:
            raise InputError(f"{other} and {row['problem']} have the same prompt, so a rollout cannot tell them apart.")

    def rollout(prompts: list[list[Message]], trainer: Any) -> dict[str, Any]:
        from accelerate.utils import gather_object

        if any(_key(prompt) not in problems for prompt in prompts):
            raise InputError("Pass make_rollout each of the trainer's datasets, the one for evaluation too.")
        if trainer.args.max_completion_length != grader.settings.max_token_length:
            raise InputError("Give the grader's max_token_length and TRL's max_completion_length the same value.")
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        chat = ChatTokenizer.of(tokenizer, **trainer.chat_template_kwargs)
        positions = getattr(trainer.model.config.get_text_config(), "max_position_embeddings", None)
        options = {"context_tokens": trainer.args.vllm_max_model_length or positions, "one_sequence": True}
        episodes = [grader.episode(problems[_key(prompt)], chat, messages=prompt, **options) for prompt in prompts]
        first = [episode.prompt.tokens for episode in episodes]
        # The processes sample together, in batches of one size, so an episode that has ended keeps its place.
        while not all(gather_object([episode.done for episode in episodes])):
            asked = [
                start if episode.done else episode.prompt.tokens for episode, start in zip(episodes, first, strict=True)
            ]
            sampled, logprobs, _ = trainer._generate_single_turn(asked, None, 1)  # TRL has no public way to sample
            grader.run(
                episode.step_tokens(
                    ids, logprobs and logprobs[n], cut_off=not set(ids[-1:]) & set(trainer.eos_token_ids)
                )
                for n, (episode, ids) in enumerate(zip(episodes, sampled, strict=True))
                if not episode.done
            )
        tokens, masks, exact = zip(*(episode.sequence() for episode in episodes), strict=True)
        return {
            "prompt_ids": first,
            "completion_ids": list(tokens),
            "env_mask": list(masks),
            "logprobs": logprobs and list(exact),
            "kernel_episode": episodes,
        }

    return rollout


def _key(prompt: Sequence[Message]) -> tuple[str, ...]:
    return tuple(message["content"] for message in prompt)


def make_reward(
    grader: BlockingGrader, tokenizer: Any = None, **chat_template_kwargs: Any
) -> Callable[..., list[float | None]]:
    """The function for `reward_funcs`. It takes a batch's completions, or episodes, of one problem as a group.

    TRL's text lacks special tokens, and reasoning tags that the prompt ends with. The trainer's `tokenizer` and
    `chat_template_kwargs` bring them back.
    """
    chat = None if tokenizer is None else ChatTokenizer.of(tokenizer, **chat_template_kwargs)
    if grader.settings.scorer == "local" and os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError(
            "Each training process would start a scorer of its own on the same devices. "
            "Start one with `kernelbench-env scorer`, and set `scorer` to its URL."
        )

    def kernel_reward(
        completions: Sequence[Any],
        problem: Sequence[str] | None = None,
        completion_ids: Sequence[Sequence[int]] | None = None,
        log_metric: Callable[[str, float], None] | None = None,
        prompts: Sequence[Any] = (),
        kernel_episode: Sequence[Episode] = (),
        **_: Any,
    ) -> list[float | None]:
        if problem is None or len(problem) != len(completions):
            raise InputError("The dataset needs a `problem` column with each row's id, as make_dataset gives it.")
        places = defaultdict(list)
        for place, name in enumerate(problem):
            places[name].append(place)
        if kernel_episode:
            groups = [grader.rewards([kernel_episode[place] for place in own]) for own in places.values()]
            verdicts = [turn.verdict for episode in kernel_episode for turn in episode.turns]
        elif grader.settings.tools:
            raise InputError("Only an episode answers tool calls. Pass the trainer make_rollout's rollout_func.")
        else:
            samples = zip(prompts or completions, completions, completion_ids or [()] * len(completions), strict=True)
            answers = [_answer(chat, *sample, grader.settings.max_token_length) for sample in samples]
            graded = grader.grade_groups(
                [(name, [answers[n][0] for n in own], [answers[n][1] for n in own]) for name, own in places.items()]
            )
            groups = [[grade.reward for grade in grades] for grades in graded]
            verdicts = [grade.verdict for grades in graded for grade in grades]
        if log_metric and verdicts:
            for status in Status:
                log_metric(f"kernel/{status}", sum(verdict.status is status for verdict in verdicts) / len(verdicts))
        rewards: dict[int, float] = {}
        for own, group in zip(places.values(), groups, strict=True):
            if set(group) != {None}:  # beside a second reward function, TRL would count a lone None as 0
                rewards |= zip(own, filled(group), strict=True)
        return list(map(rewards.get, range(len(completions))))

    return kernel_reward


def _answer(
    chat: ChatTokenizer | None, prompt: Any, completion: Any, tokens: Sequence[int], limit: int
) -> tuple[str, int]:
    """The model's last reply, and the completion's length. TRL gives text for a plain prompt, and else messages."""
    messages = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    if chat and tokens and len(messages) == 1:  # after a tool call, the tokens hold the tool's result too
        asked = Prompt("", [], [], opened_reasoning(prompt)) if isinstance(prompt, str) else chat.prompt("", prompt)
        return chat.from_tokens(asked, list(tokens), None, cut_off=False).text, len(tokens)
    reply: dict[str, Any] = next((m for m in reversed(messages) if m.get("role") == "assistant"), {})
    return reply_text(reply, len(tokens) == limit), len(tokens)
