"""Fits prompts and completions into the tokens that the trainer and the inference server allow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelbench_env.inference.policy import Completion, Prompt
from kernelbench_env.inference.tokenizer import ChatTokenizer
from kernelbench_env.problem import Problem
from kernelbench_env.rollout.prompts import Prompts, about
from kernelbench_env.runs.records import Message
from kernelbench_env.settings import EnvSettings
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
        return self._prompt(problem.id, about(problem, asked, self._control_tokens))

    @property
    def _control_tokens(self) -> Sequence[str]:
        return self.tokenizer.control_tokens if self.tokenizer else ()

    def _task(self, problem: Problem) -> list[Message]:
        messages = self.prompts.messages(problem)
        if self.settings.thinking_mode and (extra := self.settings.custom_thinking_prompt):
            system = [extra, *(message["content"] for message in messages if message["role"] == "system")]
            others = [message for message in messages if message["role"] != "system"]
            messages = [{"role": "system", "content": "\n\n".join(system)}, *others]
        return messages

    def _prompt(self, problem_id: str, messages: list[Message]) -> Prompt:
        return self.tokenizer.prompt(problem_id, messages) if self.tokenizer else Prompt(problem_id, messages, [])

    def following(self, first: Prompt, last: Prompt, completion: Completion, verdict: Verdict) -> tuple[Prompt, bool]:
        """The prompt after `last`, and whether to go on."""
        earlier = last.messages[len(first.messages) :]
        history = self.prompts.following(earlier, completion.text, verdict, completion.cut_off, self._control_tokens)
        if last.turn >= self.settings.max_turns:  # nothing is sampled from it, so it needs no tokens
            return Prompt(first.problem_id, first.messages + history, []), False
        prompt = self._fitted(first, last, completion, history)
        # Short of a full completion, going on is of use if an answer as long as the latest turn still fits.
        latest = len(prompt.tokens) - len((last if self.one_sequence else first).tokens)
        goes_on = self.budget(prompt) >= min(latest, self.settings.max_token_length)
        return replace(prompt, turn=last.turn + 1, episode=last.episode), goes_on

    def _fitted(self, first: Prompt, last: Prompt, completion: Completion, history: list[Message]) -> Prompt:
        """Unless they are kept as one sequence, the oldest turns make way for a full completion."""
        if self.tokenizer and self.one_sequence:
            return self.tokenizer.continued(last, completion, first.messages + history)
        for start in range(0, len(history), 2):
            prompt = self._prompt(first.problem_id, first.messages + history[start:])
            if self.budget(prompt) == self.settings.max_token_length:
                break
        return prompt
