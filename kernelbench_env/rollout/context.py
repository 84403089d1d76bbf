"""Fits prompts and completions into the tokens that the trainer and the inference server allow."""

from dataclasses import dataclass, replace

from kernelbench_env.inference.policy import Completion, Prompt
from kernelbench_env.inference.tokenizer import ChatTokenizer
from kernelbench_env.problem import Problem
from kernelbench_env.rollout.prompts import Prompts
from kernelbench_env.settings import EnvSettings
from kernelbench_env.verdict import Verdict


@dataclass
class Context:
    settings: EnvSettings
    prompts: Prompts
    tokenizer: ChatTokenizer
    server_tokens: int | None
    trainer_tokens: int | None = None

    def limit(self) -> tuple[int | None, str]:
        """The most tokens in a sequence, and whose limit that is."""
        if self.trainer_tokens and not (self.server_tokens and self.server_tokens < self.trainer_tokens):
            return self.trainer_tokens, "the trainer's sequence limit"
        return self.server_tokens, "the inference server's context"

    def budget(self, prompt: Prompt) -> int:
        """The most new tokens after this prompt."""
        limit, wanted = self.limit()[0], self.settings.max_token_length
        return min(wanted, limit - len(prompt.tokens)) if limit else wanted

    def first(self, problem: Problem) -> Prompt:
        messages = self.prompts.messages(problem)
        if self.settings.thinking_mode and (extra := self.settings.custom_thinking_prompt):
            system = [extra, *(message["content"] for message in messages if message["role"] == "system")]
            others = [message for message in messages if message["role"] != "system"]
            messages = [{"role": "system", "content": "\n\n".join(system)}, *others]
        return self.tokenizer.prompt(problem.id, messages)

    def following(self, first: Prompt, last: Prompt, completion: Completion, verdict: Verdict) -> Prompt | None:
        """The prompt after `last`, or None where the episode ends. The oldest turns make way for a full completion."""
        if last.turn >= self.settings.max_turns:
            return None
        earlier = last.messages[len(first.messages) :]
        history = self.prompts.following(earlier, completion.text, verdict, completion.cut_off)
        for start in range(0, len(history), 2):
            prompt = self.tokenizer.prompt(first.problem_id, first.messages + history[start:])
            if self.budget(prompt) == self.settings.max_token_length:
                break
        else:
            # Only the latest turn is left. Going on is of use if an answer as long as that turn still fits.
            if self.budget(prompt) < len(prompt.tokens) - len(first.tokens):
                return None
        return replace(prompt, turn=last.turn + 1, episode=last.episode)
