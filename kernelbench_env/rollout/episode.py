"""One episode, for every trainer: it holds the conversation, fits it to the context, and grades each answer.

A trainer only samples `prompt` and hands the completion back, until `done`. What the next prompt is, and when to stop,
is decided here alone. Step a group's episodes side by side, since answers that wait together are graded together.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelbench_env.errors import InputError
from kernelbench_env.inference.policy import Completion, Prompt
from kernelbench_env.problem import Problem
from kernelbench_env.rewards import RewardContext, reward
from kernelbench_env.rollout.context import Context
from kernelbench_env.runs.records import Message
from kernelbench_env.scorers import Scorer
from kernelbench_env.settings import Config
from kernelbench_env.settings.keys import redacted
from kernelbench_env.verdict import Status, Verdict


@dataclass(frozen=True)
class Turn:
    """One answer, and what became of it."""

    problem: Problem
    prompt: Prompt
    completion: Completion
    length: int
    """Of the completion, in tokens."""
    verdict: Verdict
    earned: float | None
    """What the verdict pays, which is None for `unscored`."""
    ignored: bool = False
    """It was cut off, under `ignore_cut_off`."""

    @property
    def reward(self) -> float | None:
        """None where there is nothing to teach."""
        return None if self.ignored else self.earned


async def graded(
    scorer: Scorer, config: Config, problem: Problem, prompt: Prompt, completion: str | Completion, tokens: int = 0
) -> Turn:
    env = config.env
    if isinstance(completion, str):
        completion = Completion(completion, [], None, tokens >= env.max_token_length)
    elif not isinstance(completion, Completion):
        raise InputError(f"Expected a completion's text, got {type(completion).__name__}.")
    length = tokens or len(completion.tokens)
    verdict = completion.verdict or redacted(await scorer.score(problem, completion.text), config)
    context = RewardContext(problem, completion.text, prompt.turn)
    earned = await reward(verdict, env, context, length / env.max_token_length)
    return Turn(problem, prompt, completion, length, verdict, earned, env.ignore_cut_off and completion.cut_off)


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

    @property
    def messages(self) -> list[Message]:
        """The conversation so far. Once the episode is done, it ends with the last feedback."""
        return self.prompt.messages

    @property
    def max_tokens(self) -> int:
        """The most tokens to sample after `prompt`."""
        return self._context.budget(self.prompt)

    async def step(self, completion: str | Completion, tokens: int = 0) -> Turn:
        """Grades the model's whole reply, and moves on. For text, `tokens` is its length, which also shows a cut."""
        self._require_under_way()
        if isinstance(completion, str) and (tokenizer := self._context.tokenizer):
            completion = tokenizer.from_text(self.prompt, completion, tokens >= self.max_tokens)
        turn = await graded(self._scorer, self._config, self.problem, self.prompt, completion, tokens)
        self.turns.append(turn)
        self.prompt, goes_on = self._context.following(self._first, self.prompt, turn.completion, turn.verdict)
        self.done = turn.completion.last or not goes_on
        return turn

    async def step_tokens(
        self, tokens: Sequence[int], logprobs: Sequence[float] | None = None, *, cut_off: bool | None = None
    ) -> Turn:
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
        self.turns.append(Turn(self.problem, self.prompt, Completion("", [], None, False), 0, verdict, None))
        self.done = True
        return self.turns[-1]

    def sequence(self) -> tuple[list[int], list[int], list[float]]:
        """Under `one_sequence`, all tokens after the first prompt, a mask of the sampled ones, and their logprobs."""
        if not self._context.one_sequence:
            raise InputError("Only an episode with one_sequence=True has a sequence. Others have one in each turn.")
        tokens, mask, logprobs = list[int](), list[int](), list[float]()
        for turn in self.turns:
            between, sampled = turn.prompt.tokens[len(self._first.tokens) + len(tokens) :], turn.completion.tokens
            tokens += between + sampled
            mask += [0] * len(between) + [1] * len(sampled)
            logprobs += [0.0] * len(between) + (turn.completion.logprobs or [0.0] * len(sampled))
        return tokens, mask, logprobs

    def _require_under_way(self) -> None:
        if self.done:
            raise InputError("This episode is over. Start another.")
