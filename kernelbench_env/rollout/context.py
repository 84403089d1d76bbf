"""Fits prompts and completions into the tokens that the trainer and the inference server allow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelbench_env.inference.policy import Completion, Prompt
from kernelbench_env.inference.tokenizer import ChatTokenizer
from kernelbench_env.inference.tool_syntax import ToolSyntax, is_meant_as_call
from kernelbench_env.problem import Problem
from kernelbench_env.rollout.control_tokens import as_text
from kernelbench_env.rollout.prompts import Prompts, about
from kernelbench_env.runs.tool_calls import SCHEMAS, Call, Message, Step
from kernelbench_env.settings import EnvSettings
from kernelbench_env.submission import strip_reasoning
from kernelbench_env.verdict import Verdict


@dataclass
class Context:
    settings: EnvSettings
    prompts: Prompts
    tokenizer: ChatTokenizer | None
    """None where a trainer moves only text. Then every prompt fits."""
    server_tokens: int | None
    trainer_tokens: int | None = None
    one_sequence: bool = False
    """Each prompt goes on from the tokens before it, for a trainer that takes an episode as one row."""
    last_feedback: bool = True
    """Whether anything reads the conversation after the last turn. Writing it is a fifth of a replay's time."""

    def __post_init__(self) -> None:
        self.syntax = ToolSyntax(self.tokenizer) if self.tokenizer and self.settings.tools else None

    def limit(self) -> tuple[int | None, str]:
        """The most tokens in a sequence, and whose limit that is."""
        if self.trainer_tokens and not (self.server_tokens and self.server_tokens < self.trainer_tokens):
            return self.trainer_tokens, "the trainer's sequence limit"
        return self.server_tokens, "the inference server's context"

    def budget(self, prompt: Prompt) -> int:
        """The most new tokens after this prompt."""
        limit, wanted = self.limit()[0], self.settings.max_token_length
        return min(wanted, limit - len(prompt.tokens)) if limit else wanted

    def first(self, problem: Problem, messages: Sequence[Message] | None = None) -> Prompt:
        """`messages` are a task that was put elsewhere, as in a trainer's dataset."""
        asked = self._task(problem) if messages is None else messages
        return self._prompt(problem.id, about(problem, asked, self.control_tokens))

    @property
    def control_tokens(self) -> Sequence[str]:
        return self.tokenizer.control_tokens if self.tokenizer else ()

    def _task(self, problem: Problem) -> list[Message]:
        messages = self.prompts.messages(problem)
        if self.settings.thinking_mode and (extra := self.settings.custom_thinking_prompt):
            system = [extra, *(message["content"] for message in messages if message["role"] == "system")]
            others = [message for message in messages if message["role"] != "system"]
            messages = [{"role": "system", "content": "\n\n".join(system)}, *others]
        return messages

    def _prompt(self, problem_id: str, messages: list[Message]) -> Prompt:
        tools = SCHEMAS if self.settings.tools else ()
        if self.tokenizer:
            return self.tokenizer.prompt(problem_id, messages, tools)
        return Prompt(problem_id, messages, [], tools=tools)

    def step_in(self, prompt: Prompt, completion: Completion) -> Step | None:
        """Its tool calls, or None if it is an answer."""
        if not prompt.tools:
            return None
        step = Step(text=completion.text, calls=completion.calls) if completion.calls else None
        if completion.calls is None and self.syntax:
            step = self.syntax.read(prompt, completion)
        if not step and is_meant_as_call(completion, self.tokenizer):
            step = Step(text=completion.text, calls=(Call.unreadable("it is malformed"),))
        if step and completion.cut_off and not completion.calls:  # the parser would finish the call for it
            return Step(text=completion.text, calls=(Call.unreadable("it was cut off at the token limit"),))
        return step

    def after_step(self, last: Prompt, completion: Completion, step: Step) -> Prompt:
        """A turn is one sequence, so that a trainer gets each of its replies after the tokens that it followed."""
        said = Step(text=strip_reasoning(step.text).strip(), calls=step.calls)
        reply, *results = said.messages(lambda text: as_text(text, text, self.control_tokens))
        if completion.message and "tool_calls" in reply:
            pairs = zip(completion.message["tool_calls"], reply["tool_calls"], strict=True)
            calls = [sent | ours if isinstance(sent, dict) else ours for sent, ours in pairs]
            reply = {key: value for key, value in completion.message.items() if value} | reply | {"tool_calls": calls}
        last = replace(last, steps=last.steps + 1)
        if self.syntax:
            return self.syntax.continued(last, completion, [reply, *results])
        return replace(last, messages=[*last.messages, reply, *results])

    def following(
        self, first: Prompt, last: Prompt, completion: Completion, verdict: Verdict, faster: Verdict | None = None
    ) -> tuple[Prompt, bool]:
        """The next turn's prompt, and whether to go on. `faster` is an earlier turn's verdict that beat this one."""
        if last.turn >= self.settings.max_turns and not self.last_feedback:
            return last, False
        earlier, tokens = last.messages[len(first.messages) :], self.control_tokens
        history = self.prompts.following(earlier, completion.text, verdict, completion.cut_off, tokens, faster)
        if last.turn >= self.settings.max_turns:  # nothing is sampled from it, so it needs no tokens
            return Prompt(first.problem_id, first.messages + history, []), False
        prompt = self._fitted(first, last, completion, history)
        # Short of a full completion, going on is of use if an answer as long as the latest turn still fits.
        latest = len(prompt.tokens) - len((last if self.one_sequence else first).tokens)
        goes_on = self.budget(prompt) >= min(latest, self.settings.max_token_length)
        return replace(prompt, turn=last.turn + 1, episode=last.episode, steps=0), goes_on

    def _fitted(self, first: Prompt, last: Prompt, completion: Completion, history: list[Message]) -> Prompt:
        """Unless they are kept as one sequence, the oldest turns make way for a full completion."""
        if self.tokenizer and self.one_sequence:
            return self.tokenizer.continued(last, completion, first.messages + history)
        for start in range(0, len(history), 2):
            prompt = self._prompt(first.problem_id, first.messages + history[start:])
            if self.budget(prompt) == self.settings.max_token_length:
                break
        return prompt
