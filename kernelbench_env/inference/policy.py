"""What every source of completions looks like."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from kernelbench_env.runs.tool_calls import Call, Message
from kernelbench_env.verdict import Verdict


@dataclass(frozen=True)
class Prompt:
    problem_id: str
    messages: list[Message]
    tokens: list[int]
    opening: str = ""
    """A reasoning tag that the chat template opens for the model, so that the completion lacks it."""
    turn: int = 1
    episode: int = 0
    """Which of the problem's saved episodes a replay gives. The first of them, where several are sampled."""
    tools: Sequence[dict[str, Any]] = ()
    """The schemas of those on offer."""
    steps: int = 0
    """How many replies of its turn have called them."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float
    top_p: float = 1.0
    top_k: int = 0
    model: str | None = None
    """The weights to stay with while the server has them. By default the newest."""


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]
    logprobs: list[float] | None
    """One per token. None when the tokens were made from the text, and so may not be those that were sampled."""
    cut_off: bool
    model: str = ""
    calls: tuple[Call, ...] | None = None
    """Its tool calls, where they came apart from the text. None if they are still in it."""
    message: Message | None = None
    """As a chat API gave it. Some want their reasoning and signatures back with the results."""
    # What only a replay knows:
    file: str | None = None
    last: bool = False
    """Its episode has no further turn."""
    verdict: Verdict | None = None
    """A stored one that still holds."""

    def as_sent(self, message: Message) -> "Completion":
        """With the tool calls of a chat API's message."""
        return replace(self, calls=tuple(map(Call.read, message.get("tool_calls") or ())), message=message)


class SamplingError(Exception):
    """The server refused one request, or answered it with something unusable. Costs one group."""


class Policy(Protocol):
    @property
    def context_tokens(self) -> int | None:
        """The most tokens in a prompt and its completion, if known."""
        ...

    @property
    def model(self) -> str:
        """The model that would answer now."""
        ...

    @property
    def requests(self) -> int:
        """In flight."""
        ...

    async def sample(self, prompt: Prompt, count: int, sampling: Sampling) -> list[Completion]:
        """Exactly `count` completions. Waits out an outage."""
        ...
