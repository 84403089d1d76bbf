"""The Python API: a scorer together with the environment's problems, prompts and rewards."""

import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from anyio.from_thread import BlockingPortal, start_blocking_portal

from kernelbench_env import scorers
from kernelbench_env.errors import HostError, InputError
from kernelbench_env.inference.policy import Prompt
from kernelbench_env.inference.tokenizer import ChatTokenizer
from kernelbench_env.problem import Problem
from kernelbench_env.problems import Split, load_problem
from kernelbench_env.problems.dataset import is_corpus_row
from kernelbench_env.rewards import own_function
from kernelbench_env.rollout.context import Context
from kernelbench_env.rollout.credit import episode_rewards, tied_rewards
from kernelbench_env.rollout.curriculum import Audits, ProblemPool
from kernelbench_env.rollout.episode import Episode, Turn, graded
from kernelbench_env.rollout.growth import Growth
from kernelbench_env.rollout.prompts import Prompts
from kernelbench_env.rollout.tools import Tools
from kernelbench_env.runs.tool_calls import Call, Message
from kernelbench_env.scorers.local import LocalScorer
from kernelbench_env.settings import Config, EnvSettings, ServerSettings, load_config
from kernelbench_env.sizes import resized
from kernelbench_env.system.tasks import run_all
from kernelbench_env.verdict import Audit, Status, Verdict


@dataclass(frozen=True)
class Grade:
    verdict: Verdict
    reward: float | None
    """None where there is nothing to teach. Give such a sample no advantage, rather than a low reward."""


class Grader:
    """Made by `open_grader`, or directly over a scorer that has been entered. A problem may be given by its id."""

    def __init__(self, scorer: scorers.Scorer, settings: EnvSettings, servers: Sequence[ServerSettings] = ()) -> None:
        """The keys of `servers`, and $OPENAI_API_KEY, are masked in what submissions say."""
        own_function(settings.reward)
        self.settings = settings
        self._scorer, self._config = scorer, Config(settings, servers)
        self._prompts = Prompts(settings, scorer.device, settings.prompts, settings.upstream_prompt)
        self._audits = Audits(scorer if settings.rules.audits_problems else None)
        self._left_out: dict[str, str] = {}
        self._growth = Growth(scorer, settings)
        self._found: dict[str, Problem] = {}
        self._posed: dict[str, Problem] = {}  # rows of a corpus, at the sizes that their ids have come to mean

    @property
    def left_out(self) -> dict[str, str]:
        """The problems that audits have found unfit so far, and why."""
        return dict(self._left_out)

    @cached_property
    def split(self) -> Split:
        """The selected problems, before any audit. They are read when first needed, which may take a download."""
        return self.settings.split()

    @cached_property
    def selection(self) -> dict[str, Problem]:
        """Both sides of the split, by id."""
        return {problem.id: problem for side in self.split for problem in side}

    async def selected(self, name: str) -> Problem:
        """For an id that a client sent: audited, grown, and only from the selection, so never a file of its choice."""
        if (problem := self.selection.get(name)) is None:
            raise InputError(f"{name[:200]} is not among this server's problems, `{self.settings.problems}`.")
        if not (audit := await self._audit(problem)).conclusive:
            raise HostError(f"{name} could not be audited. Try again.")
        if not audit.trainable:
            raise InputError(f"{name} is left out: {audit.reason}")
        return await self.grown(problem)

    async def problems(self, held_out: bool = False) -> list[Problem]:
        """One side of the split, less what the audit finds unfit, and with small training problems grown."""
        if not (side := self.split.held_out if held_out else self.split.train):
            raise InputError("No problem is held out, since eval_fraction is 0.")
        audits = zip(side, await run_all(map(self._audit, side)), strict=True)
        pool = ProblemPool(side, None)
        pool.left_out = {p.id: audit.reason for p, audit in audits if audit.conclusive and not audit.trainable}
        pool.require_any()
        problems = await run_all(map(self.grown, pool.usable()))
        await self._leave_the_gpu()
        return problems

    async def admits(self, problem: Problem | str) -> bool:
        """Whether the problem is fit to train on."""
        return (await self._audit(self._find(problem))).trainable

    async def grown(self, problem: Problem) -> Problem:
        """One of `split`, at the sizes that training uses. Only a corpus's rows on the training side change."""
        if not is_corpus_row(problem) or problem.digest not in self._training:
            return problem
        if problem.digest not in self._posed:
            self._posed.setdefault(problem.digest, resized(problem, await self._growth.sizes(problem)))
        return self._posed[problem.digest]

    def messages(self, problem: Problem | str) -> list[Message]:
        """The chat messages that ask for a kernel."""
        return self._prompts.messages(self._as_known(problem))

    def episode(
        self,
        problem: Problem | str,
        tokenizer: ChatTokenizer | None = None,
        *,
        messages: Sequence[Message] | None = None,
        context_tokens: int | None = None,
        one_sequence: bool = False,
    ) -> Episode:
        """`messages` replace the first prompt. With a tokenizer, every turn is made to fit `context_tokens`."""
        if not isinstance(tokenizer, ChatTokenizer | None):
            raise InputError("Pass a Hugging Face tokenizer as ChatTokenizer.of(tokenizer).")
        if (context_tokens or one_sequence) and not tokenizer:
            raise InputError("An episode needs a tokenizer for context_tokens or one_sequence.")
        problem = self._as_known(problem)
        context = Context(self.settings, self._prompts, tokenizer, context_tokens, one_sequence=one_sequence)
        if context.syntax:
            context.syntax.require_parser()
        first = context.first(problem, messages)
        if context.budget(first) <= 0:
            raise InputError(f"The prompt of {problem.id} fills the context, with {len(first.tokens)} tokens.")
        return Episode(problem, first, context, self._scorer, self._config)

    async def rewards(self, episodes: Sequence[Episode]) -> list[float | None]:
        """One for each finished episode of a group, with speeds tied. None where there is nothing to teach."""
        if len({episode.problem.digest for episode in episodes}) != 1 or not all(each.done for each in episodes):
            raise InputError("Expected finished episodes of one problem.")
        return await episode_rewards([episode.turns for episode in episodes], self.settings)

    async def grade(self, problem: Problem | str, completion: str, tokens: int = 0, *, turn: int = 1) -> Grade:
        """Scores any problem, audited or not. `tokens` is the completion's length, for the length penalty."""
        result = await self._graded(await self._settled(problem), completion, tokens, turn)
        return Grade(result.verdict, result.reward)

    async def call_tool(self, problem: Problem | str, name: str, code: str) -> Call:
        """One call outside any episode, with its `result` and `verdict`."""
        tools = Tools(self._scorer, self._config, self._prompts)
        return await tools.call(await self._settled(problem), Call(name=name, code=code))

    async def grade_group(
        self, problem: Problem | str, completions: Sequence[str], tokens: Sequence[int] | None = None
    ) -> list[Grade]:
        """As training does: speeds within the timing noise get one reward, and an unfit problem gets none."""
        if isinstance(completions, str) or (tokens is not None and len(tokens) != len(completions)):
            raise InputError("Expected a list of completions, and as many lengths in `tokens` if that is given.")
        problem = await self._settled(problem)
        if not (audit := await self._audit(problem)).trainable:
            reason = f"The problem is left out: {audit.reason}"
            return [Grade(Verdict(status=Status.UNSCORED, feedback=reason), None) for _ in completions]
        answers = zip(completions, tokens or [0] * len(completions), strict=True)
        turns = await run_all(self._graded(problem, *answer) for answer in answers)
        tied = await tied_rewards([[turn] for turn in turns], self.settings)
        return [Grade(turn.verdict, reward) for turn, [reward] in zip(turns, tied, strict=True)]

    async def _audit(self, problem: Problem) -> Audit:
        audit = await self._audits.of(problem)
        if audit.conclusive and not audit.trainable:
            self._left_out[problem.id] = audit.reason
        return audit

    async def _leave_the_gpu(self) -> None:
        if isinstance(self._scorer, LocalScorer) and self._scorer.device.kind == "cuda":
            await self._scorer.unload()

    async def _graded(self, problem: Problem, completion: str, tokens: int, turn: int = 1) -> Turn:
        unseen = Prompt(problem.id, [], [], turn=turn)
        return await graded(self._scorer, self._config, problem, unseen, completion, tokens)

    @cached_property
    def _training(self) -> set[str]:
        return {problem.digest for problem in self.split.train}

    async def _settled(self, problem: Problem | str) -> Problem:
        """A Problem is taken as it is, since its prompt may have been made elsewhere."""
        return problem if isinstance(problem, Problem) else await self.grown(self._find(problem))

    def _as_known(self, problem: Problem | str) -> Problem:
        """Without waiting for the device. An id that was shown before it could be grown keeps its sizes."""
        found = self._find(problem)
        shown_by_id = isinstance(problem, str) and is_corpus_row(found)
        return self._posed.setdefault(found.digest, found) if shown_by_id else found

    def _find(self, problem: Problem | str) -> Problem:
        if isinstance(problem, Problem):
            return problem
        if not isinstance(problem, str):
            raise InputError(f"Expected a problem or its id, such as 1/19, got {problem!r}.")
        if problem not in self._found:
            # A problem from a folder is known only through the selection, but reading that can take a download.
            direct = problem.startswith("starter/") or os.path.isfile(problem)
            selection = [] if direct else [*self.split.train, *self.split.held_out]
            found = next((selected for selected in selection if selected.id == problem), None)
            self._found[problem] = found or load_problem(problem, self.settings.dataset)
        return self._found[problem]


def read_config(config: str | Path | None, changes: dict[str, Any]) -> Config:
    """A config, with its `env:` keys changed as `--env.KEY` flags would change them."""
    flags = {f"env.{key}": str(list(value) if isinstance(value, tuple) else value) for key, value in changes.items()}
    return load_config(None if config is None else str(config), flags)


@asynccontextmanager
async def open_grader(config: str | Path | None = None, **settings: Any) -> AsyncIterator[Grader]:
    """`config` is a YAML file or a shipped config's name, and each keyword is one of the `env:` keys."""
    read = read_config(config, settings)
    own_function(read.env.reward)
    async with scorers.open_scorer(read.env.scoring()) as scorer:
        yield Grader(scorer, read.env, read.servers)


T = TypeVar("T")


class BlockingGrader:
    """A Grader on a thread of its own, used with `with`. Any thread may call it, even one that runs an event loop."""

    def __init__(self, config: str | Path | None = None, **settings: Any) -> None:
        self.settings = read_config(config, settings).env
        self._arguments = config, settings
        self._stack = ExitStack()
        self._open: tuple[BlockingPortal, Grader] | None = None

    def __enter__(self) -> Self:
        if self._open:
            raise InputError("This BlockingGrader is already open.")
        config, settings = self._arguments
        with ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            self._open = portal, stack.enter_context(portal.wrap_async_context_manager(open_grader(config, **settings)))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._open = None
        self._stack.close()

    @property
    def left_out(self) -> dict[str, str]:
        return self._opened()[1].left_out

    def problems(self, held_out: bool = False) -> list[Problem]:
        return self._call(lambda grader: grader.problems(held_out))

    def messages(self, problem: Problem | str) -> list[Message]:
        return self._opened()[1].messages(problem)

    def episode(self, problem: Problem | str, tokenizer: ChatTokenizer | None = None, **options: Any) -> Episode:
        """Pass its steps to `run`."""
        return self._opened()[1].episode(problem, tokenizer, **options)

    def rewards(self, episodes: Sequence[Episode]) -> list[float | None]:
        return self._call(lambda grader: grader.rewards(episodes))

    def grade(self, problem: Problem | str, completion: str, tokens: int = 0, *, turn: int = 1) -> Grade:
        return self._call(lambda grader: grader.grade(problem, completion, tokens, turn=turn))

    def grade_group(
        self, problem: Problem | str, completions: Sequence[str], tokens: Sequence[int] | None = None
    ) -> list[Grade]:
        return self._call(lambda grader: grader.grade_group(problem, completions, tokens))

    def grade_groups(
        self, groups: Sequence[tuple[Problem | str, Sequence[str], Sequence[int] | None]]
    ) -> list[list[Grade]]:
        """`grade_group` for each set of arguments, all at once."""
        grader = self._opened()[1]
        return self.run(grader.grade_group(*group) for group in groups)

    def run(self, steps: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        """Runs episodes' steps all at once, which keeps every device and compiler busy.

        If this process uses a GPU too, it and a local scorer each free their spare memory for the other's turn.
        """
        steps = list(steps)  # a generator may sample, which belongs on the caller's thread
        torch, shared = sys.modules.get("torch"), False
        if torch and (shared := torch.cuda.is_initialized() and self.settings.scorer == "local"):
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        results = self._call(lambda _: run_all(steps))
        if shared:
            self._call(Grader._leave_the_gpu)
        return results

    def _opened(self) -> tuple[BlockingPortal, Grader]:
        if not self._open:
            raise InputError("Use the BlockingGrader inside its `with` block.")
        return self._open

    def _call(self, work: Callable[[Grader], Awaitable[T]]) -> T:
        portal, grader = self._opened()
        future = portal.start_task_soon(work, grader)
        try:
            return future.result()
        finally:
            future.cancel()  # Ctrl-C stops the work too
