"""Whole episodes in slime, each as one sequence in which the feedback is masked.

`generate` plays an episode through slime's own sampling, and pays it alone. slime shows whole groups only to its sample
filter, so `settle` goes there, to tie their speeds and give episodes without a reward no advantage.
"""

import copy
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from anyio.from_thread import start_blocking_portal

from kernelbench_env.errors import InputError
from kernelbench_env.inference.tokenizer import ChatTokenizer
from kernelbench_env.integrations.grader import BlockingGrader
from kernelbench_env.integrations.workers import read_problem, worker_grader, worker_settings
from kernelbench_env.rollout.credit import episode_rewards, filled

if TYPE_CHECKING:
    from datasets import Dataset

_TURNS = "kernelbench_turns"


def make_dataset(grader: BlockingGrader, held_out: bool = False) -> "Dataset":
    """A `prompt` for each problem that passes the audit, and the problem itself as its `label`."""
    from datasets import Dataset

    problems = grader.problems(held_out)
    return Dataset.from_list([{"prompt": grader.messages(p), "label": p.model_dump_json()} for p in problems])


async def generate(args: Namespace, sample: Any, sampling_params: dict[str, Any], evaluation: bool = False) -> Any:
    from slime.rollout import sglang_rollout

    if isinstance(sample.prompt, str):
        raise InputError("The prompt must stay a list of messages. Leave out --apply-chat-template.")
    if not (evaluation or args.rollout_sample_filter_path):
        raise InputError(
            f"Pass --rollout-sample-filter-path {__name__}.settle, or unscored episodes count as failures."
        )
    grader = await worker_grader(_settings(args, sampling_params["max_new_tokens"]), "kernelbench.scorer")
    state, status = sglang_rollout.GenerateState(args), sample.Status
    chat = ChatTokenizer.of(state.tokenizer, **args.apply_chat_template_kwargs or {})
    limit = args.eval_max_context_len if evaluation else args.rollout_max_context_len
    episode = grader.episode(
        read_problem(sample.label), chat, messages=sample.prompt, context_tokens=limit, one_sequence=True
    )

    played = copy.deepcopy(sample)  # slime may send an aborted sample again, which must then start afresh
    played.tokens = list(episode.prompt.tokens)
    while not (episode.done or state.aborted):
        if between := episode.prompt.tokens[len(played.tokens) :]:
            played.append_response_tokens(args, tokens=between, trainable=False, text=chat.decode(between))
        played.status, start = status.PENDING, len(played.tokens)
        budget = {"max_new_tokens": played.response_length + episode.max_tokens}  # slime takes the response off it
        await sglang_rollout.generate(args, played, sampling_params | budget)
        if played.status is status.ABORTED:
            episode.abort()
        else:
            await episode.step_tokens(played.tokens[start:], cut_off=played.status is status.TRUNCATED)
    if state.aborted:
        sample.status = status.ABORTED
        return sample

    [reward] = await episode_rewards([episode.turns], grader.settings)
    played.reward, played.remove_sample = reward or 0.0, reward is None
    if not evaluation:
        played.metadata[_TURNS] = episode.turns
    return played


def settle(args: Namespace, groups: list[list[Any]]) -> None:
    settings = worker_settings(_settings(args, args.rollout_max_response_len))
    with start_blocking_portal() as portal:  # slime calls this on its running loop, and does not await it
        for group in groups:
            rewards = portal.call(episode_rewards, [sample.metadata.pop(_TURNS) for sample in group], settings)
            for sample, reward in zip(group, filled(rewards), strict=True):
                sample.reward = reward


def _settings(args: Namespace, max_tokens: int) -> dict[str, Any]:
    """From the file of --custom-config-path."""
    return {**(getattr(args, "kernelbench", None) or {}), "max_token_length": max_tokens}
