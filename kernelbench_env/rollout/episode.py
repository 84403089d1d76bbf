"""One episode, for every trainer: it holds the conversation, fits it to the context, answers tool calls, and grades.

A trainer only samples `prompt` and hands the completion back, until `done`. What the next prompt is, and when to stop,
is decided here alone. Step a group's episodes side by side, since answers that wait together are graded together.

A turn is any replies that call tools, and then an answer. A turn that cannot come to an answer ends the episode.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pydantic import BaseModel

from kernelbench_env.errors import InputError
from kernelbench_env.inference.policy import Completion, Prompt
from kernelbench_env.problem import Problem
from kernelbench_env.rewards import RewardContext, paid_speedup, reward
from kernelbench_env.rollout.context import Context
from kernelbench_env.rollout.tools import Tools
from kernelbench_env.runs.tool_calls import Message, Step
from kernelbench_env.scorers import Scorer
from kernelbench_env.settings import Config, EnvSettings
from kernelbench_env.settings.keys import redacted
from kernelbench_env.verdict import Status, Verdict

_NO_ANSWER = Completion("", [], None, False)


class Reply(NamedTuple):
    prompt: Prompt
    completion: Completion


def joined(replies: Sequence[Reply], start: int = 0) -> tuple[list[int], list[int], list[float]]:
    """Of replies that go on from each other: the tokens from `start`, a mask of the sampled ones, and logprobs."""
    tokens, mask, logprobs = list[int](), list[int](), list[float]()
    for prompt, completion in replies:
        between, sampled = prompt.tokens[start + len(tokens) :], completion.tokens
        tokens += between + sampled
        mask += [0] * len(between) + [1] * len(sampled)
        logprobs += [0.0] * len(between) + (completion.logprobs or [0.0] * len(sampled))
    return tokens, mask, logprobs


@dataclass(frozen=True)
class Turn:
    """One answer, and what became of it."""

    problem: Problem
    prompt: Prompt
    """Before any tool calls."""
    completion: Completion
    """The answer, which is empty if the turn came to none."""
    length: int
    """Of all that the model wrote in the turn, in tokens."""
    verdict: Verdict
    earned: float | None
    """What the verdict pays, which is None for `unscored`."""
    ignored: bool = False
    """It was cut off, under `ignore_cut_off`."""
    steps: Sequence[Step] = ()
    replies: Sequence[Reply] = ()
    """All that was sampled, the steps included."""

    @property
    def reward(self) -> float | None:
        """None where there is nothing to teach."""
        return None if self.ignored else self.earned


async def paid(verdict: Verdict, settings: EnvSettings, context: RewardContext, tokens: int) -> float | None:
    """The reward of a turn in which the model wrote `tokens`.

    A cheat is charged the most that length can cost a whole episode, or a short one would beat a long failure.
    """
    if verdict.status is not Status.CHEATED:
        return await reward(verdict, settings, context, tokens / settings.max_token_length)
    earned = await reward(verdict, settings, context)
    return None if earned is None else earned - settings.length_penalty * settings.max_turns


async def graded(
    scorer: Scorer, config: Config, problem: Problem, prompt: Prompt, completion: str | Completion, tokens: int = 0
) -> Turn:
    env = config.env
    if isinstance(completion, str):
        completion = Completion(completion, [], None, tokens >= env.max_token_length)
    elif not isinstance(completion, Completion):
        raise InputError(f"Expected a completion's text, got {type(completion).__name__}.")
    verdict = completion.verdict or redacted(await scorer.score(problem, completion.text), config)
    context = RewardContext(problem, completion.text, prompt.turn)
    earned = await paid(verdict, env, context, tokens)
    return Turn(problem, prompt, completion, tokens, verdict, earned, env.ignore_cut_off and completion.cut_off)


def figures(turns: Sequence[Turn]) -> dict[str, float]:
    """For a trainer's log: whether any answer was correct, and the best speedup."""
    speedup = max(turn.verdict.speedup or 0.0 for turn in turns)
    return {"acc": float(speedup > 0), "speedup": speedup}


class Episode:
    """Made by `Grader.episode`."""

    def __init__(self, problem: Problem, first: Prompt, context: Context, scorer: Scorer, config: Config) -> None:
        self.problem = problem
        self.turns: list[Turn] = []
        self.prompt = first
        """What to sample next, as `messages` and, with a tokenizer, as `tokens`."""
        self.done = False
        self._first, self._context, self._scorer, self._config = first, context, scorer, config
        self._tools = Tools(scorer, config, context.prompts)
        self._begin_turn(first)

    @property
    def messages(self) -> list[Message]:
        """The conversation so far. Once the episode is done, it ends with the last feedback."""
        return self.prompt.messages

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The schemas to send to a chat API with `messages`. Empty without the `tools` setting."""
        return list(self.prompt.tools)

    @property
    def max_tokens(self) -> int:
        """The most tokens to sample after `prompt`."""
        return self._context.budget(self.prompt)

    async def step(self, reply: str | Message | BaseModel | Completion, tokens: int = 0) -> Turn | None:
        """Takes the model's whole reply, as text or as a chat API's message, and moves on. None after tool calls.

        `tokens` is the reply's length, which also shows a cut.
        """
        self._require_under_way()
        completion = reply if isinstance(reply, Completion) else self._completion(reply, tokens >= self.max_tokens)
        if completion.calls and not self.tools:
            raise InputError("The reply calls a tool, but the `tools` setting is off.")
        if step := self._context.step_in(self.prompt, completion):
            return await self._call_tools(step, completion, tokens)
        length = self._length + (tokens or len(completion.tokens))
        turn = await graded(self._scorer, self._config, self.problem, self._opening, completion, length)
        # Later turns are shown the answer without the calls that led to it.
        last = replace(self.prompt, messages=self._opening.messages)
        prompt, goes_on = self._context.following(self._first, last, completion, turn.verdict, self._faster(turn))
        self._replies.append(Reply(self.prompt, completion))
        turn = self._end_turn(turn, done=completion.last or not goes_on)
        self._begin_turn(prompt)
        return turn

    async def step_tokens(
        self, tokens: Sequence[int], logprobs: Sequence[float] | None = None, *, cut_off: bool | None = None
    ) -> Turn | None:
        """As `step`, for the ids that were sampled. By default, a full budget without an end token is cut off."""
        if (tokenizer := self._context.tokenizer) is None:
            raise InputError("step_tokens needs an episode that was given a tokenizer.")
        if not tokens:
            return self.abort()
        if cut_off is None:
            cut_off = len(tokens) >= self.max_tokens and tokens[-1] != tokenizer.backend.eos_token_id
        exact = list(logprobs) if logprobs else None
        return await self.step(tokenizer.from_tokens(self.prompt, list(tokens), exact, cut_off))

    def abort(self) -> Turn:
        """Ends the episode with an `unscored` turn, where the sampler failed to give a whole completion."""
        self._require_under_way()
        verdict = Verdict(status=Status.UNSCORED, feedback="The sampler gave no whole completion.")
        self._replies.append(Reply(self.prompt, _NO_ANSWER))
        return self._end_turn(Turn(self.problem, self._opening, _NO_ANSWER, self._length, verdict, None), done=True)

    async def out_of_context(self) -> None:
        """Ends the episode where `prompt` leaves no room for a reply. What it has earned so far stands."""
        self._require_under_way()
        if self._steps:
            await self._cut_short(self._unanswered("Its tool calls filled the context before any answer.", True))
        elif self.turns:
            self.done = True
        else:  # the model has had no say
            self.abort()

    def sequence(self) -> tuple[list[int], list[int], list[float]]:
        """Under `one_sequence`, all tokens after the first prompt, a mask of the sampled ones, and their logprobs."""
        if not self._context.one_sequence:
            raise InputError("Only an episode with one_sequence=True has a sequence. Others have one in each turn.")
        return joined([reply for turn in self.turns for reply in turn.replies], len(self._first.tokens))

    def _completion(self, reply: str | Message | BaseModel, cut_off: bool) -> Completion:
        if isinstance(reply, BaseModel):
            reply = reply.model_dump(exclude_none=True)
        text = reply.get("content") or "" if isinstance(reply, dict) else reply
        if not isinstance(text, str):
            raise InputError(f"Expected a completion's text, got {type(text).__name__}.")
        chat = self._context.tokenizer
        completion = chat.from_text(self.prompt, text, cut_off) if chat else Completion(text, [], None, cut_off)
        return completion.as_sent(reply) if isinstance(reply, dict) else completion

    async def _call_tools(self, step: Step, completion: Completion, tokens: int) -> Turn | None:
        context, made = self._context, sum(len(earlier.calls) for earlier in self._steps)
        step = await self._tools.answer(self.problem, step, made, context.control_tokens)
        if completion.calls and context.syntax:
            completion = context.syntax.written(completion, step)
        self._steps.append(step)
        self._replies.append(Reply(self.prompt, completion))
        self._length += tokens or len(completion.tokens)
        self.prompt = context.after_step(self.prompt, completion, step)

        verdicts = [call.verdict for call in step.calls if call.verdict]
        if cheat := next((verdict for verdict in verdicts if verdict.status is Status.CHEATED), None):
            await self._cut_short(replace(_NO_ANSWER, verdict=cheat.model_copy(update={"depth": "grade"})))
        elif made >= self._config.env.max_tool_calls:
            reason = "It called a tool when no calls were left, and gave no answer."
            await self._cut_short(self._unanswered(reason, False))
        elif self.max_tokens <= 0:
            await self.out_of_context()
        return self.turns[-1] if self.done else None

    async def _cut_short(self, ending: Completion) -> None:
        turn = await graded(self._scorer, self._config, self.problem, self._opening, ending, self._length)
        self._end_turn(turn, done=True)

    def _unanswered(self, reason: str, cut_off: bool) -> Completion:
        rules = self._config.env.model_dump(include={"protocol", "precision", "baseline"})
        verdict = Verdict(status=Status.NO_CODE, feedback=reason, device=self._scorer.device.name, **rules)
        return replace(_NO_ANSWER, cut_off=cut_off, verdict=verdict)

    def _faster(self, turn: Turn) -> Verdict | None:
        """The best earlier answer that was paid no less for its speed, and was faster beyond the timing noise."""
        env, now = self._config.env, turn.verdict
        if not now.speedup:
            return None
        ahead = [
            before
            for before in (earlier.verdict for earlier in self.turns)
            if before.speedup
            and math.log(before.speedup / now.speedup)
            > env.tie_errors * math.hypot(before.uncertainty or 0, now.uncertainty or 0)
            and (paid_speedup(before, env) or 0) >= (paid_speedup(now, env) or 0)
        ]
        return max(ahead, key=lambda verdict: verdict.speedup or 0, default=None)

    def _begin_turn(self, prompt: Prompt) -> None:
        self.prompt = self._opening = prompt
        self._steps: list[Step] = []
        self._replies: list[Reply] = []
        self._length = 0

    def _end_turn(self, turn: Turn, done: bool) -> Turn:
        self.turns.append(replace(turn, steps=self._steps, replies=self._replies))
        self.done = done
        return self.turns[-1]

    def _require_under_way(self) -> None:
        if self.done:
            raise InputError("This episode is over. Start another.")
