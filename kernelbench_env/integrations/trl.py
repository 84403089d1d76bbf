"""A dataset and a reward function for TRL's GRPOTrainer and RLOOTrainer. TRL itself is not imported."""

import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from datasets import Dataset

from kernelbench_env.errors import InputError
from kernelbench_env.inference.policy import Prompt
from kernelbench_env.inference.tokenizer import ChatTokenizer
from kernelbench_env.integrations.grader import BlockingGrader, Grade
from kernelbench_env.submission import opened_reasoning
from kernelbench_env.verdict import Status


def make_dataset(grader: BlockingGrader, held_out: bool = False) -> Dataset:
    """A `prompt` and a `problem` for each problem that passes the audit."""
    return Dataset.from_list([{"prompt": grader.messages(p), "problem": p.id} for p in grader.problems(held_out)])


def make_reward(
    grader: BlockingGrader, tokenizer: Any = None, **chat_template_kwargs: Any
) -> Callable[..., list[float | None]]:
    """The function for `reward_funcs`. It takes a batch's completions of one problem as a group.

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
        **_: Any,
    ) -> list[float | None]:
        if problem is None or len(problem) != len(completions):
            raise InputError("The dataset needs a `problem` column with each row's id, as make_dataset gives it.")
        places = defaultdict(list)
        for place, name in enumerate(problem):
            places[name].append(place)
        lengths = [len(ids) for ids in completion_ids] if completion_ids else [0] * len(completions)
        if chat and completion_ids:
            texts = [_decoded(chat, *sample) for sample in zip(prompts, completion_ids, strict=True)]
        else:
            limit = grader.settings.max_token_length
            texts = [_text(each, length == limit) for each, length in zip(completions, lengths, strict=True)]
        groups = grader.grade_groups(
            [(name, [texts[place] for place in own], [lengths[place] for place in own]) for name, own in places.items()]
        )
        rewards: dict[int, float | None] = {}
        for own, grades in zip(places.values(), groups, strict=True):
            rewards |= zip(own, _filled(grades), strict=True)
        if log_metric and texts:
            statuses = [grade.verdict.status for grades in groups for grade in grades]
            for status in Status:
                log_metric(f"kernel/{status}", statuses.count(status) / len(statuses))
        return [rewards[place] for place in range(len(texts))]

    return kernel_reward


def _decoded(chat: ChatTokenizer, prompt: Any, tokens: Sequence[int]) -> str:
    asked = Prompt("", [], [], opened_reasoning(prompt)) if isinstance(prompt, str) else chat.prompt("", prompt)
    return chat.from_tokens(asked, list(tokens), [], cut_off=not tokens).text


def _text(completion: Any, cut_off: bool) -> str:
    """TRL gives text for a plain prompt, and a list of messages for a chat."""
    messages = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    message: dict[str, Any] = next((m for m in reversed(messages) if m.get("role") == "assistant"), {})
    # Text that was cut off may be reasoning whose tag we never saw, so it counts only from where that is seen to end.
    doubtful = cut_off and not (message.get("reasoning_content") or message.get("thinking"))
    return ("<think>" if doubtful else "") + (message.get("content") or "")


def _filled(grades: Sequence[Grade]) -> list[float | None]:
    """A sample without a reward gets its siblings' mean. Beside a second reward function, TRL would count None as 0."""
    known = [grade.reward for grade in grades if grade.reward is not None]
    mean = statistics.mean(known) if known else None
    return [mean if grade.reward is None else grade.reward for grade in grades]
