"""Tool calls in a model's own syntax: its chat template writes them, and transformers's response parser reads them."""

import copy
import re
import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from kernelbench_env.errors import InputError
from kernelbench_env.inference.policy import Completion, Prompt
from kernelbench_env.inference.tokenizer import ChatTokenizer
from kernelbench_env.runs.tool_calls import SCHEMAS, TOOLS, Call, Message, Step
from kernelbench_env.submission import opened_reasoning, strip_reasoning
from kernelbench_env.system import extras

_ASKED: Message = {"role": "user", "content": "."}

# TRL's response templates read a call only as the chat template spells it. gpt-oss and Llama 3 also use the other
# spellings that their makers document. By the template's `start_anchor`:
_SPELLINGS = {
    "<|start|>assistant": {
        "open_pattern": r"to=functions\.(?P<name>[^\s<]++)(?:[\w ]|<\|(?:channel|constrain)\|>)*<\|message\|>"
    },
    "<|start_header_id|>assistant<|end_header_id|>\n\n": {
        "open_pattern": r'(?:<\|python_tag\|>\s*)?\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]+)",'
        r'\s*"(?:parameters|arguments)":\s*',
        "close_pattern": r"\}\s*<\|eo[tm]_id\|>\s*",
    },
}
_UNQUOTED = "(?<!`)"
_CALL_PART = re.compile(
    r"^[ \t]*+<(?:\|?tool_call|\|python_tag\||function=|parameter=|arg_key>)"
    rf"|{_UNQUOTED}(?:\[TOOL_CALLS\]|<tool_call>\s*[<{{])",
    re.MULTILINE,
)
_CALL_ENDS = ("</tool_call>", "<|call|>", "<|eom_id|>", "<|observation|>", "<|tool_response>")


def is_meant_as_call(completion: Completion, tokenizer: ChatTokenizer | None) -> bool:
    """Parsers leave a call that is too far from their syntax in the text, where its code could pass for an answer."""
    last_token = tokenizer.decode(completion.tokens[-1:]) if tokenizer else ""  # the text lacks it
    ends_as_call = last_token in _CALL_ENDS or completion.text.rstrip().endswith(_CALL_ENDS)
    return ends_as_call or bool(_CALL_PART.search(strip_reasoning(completion.text)))


def _shared(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of their common beginning."""
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class ToolSyntax:
    def __init__(self, tokenizer: ChatTokenizer) -> None:
        """Raises InputError unless the chat template shows the tools, their calls and their results."""
        self._tokenizer = tokenizer
        step = Step(calls=(Call(id="call00000", name="test", code="probe_code", result="probe_result"),))
        try:
            shown = tokenizer.rendered([_ASKED, *step.messages(parsed=True)], SCHEMAS)
        except InputError:
            shown = ""
        if not all(part in shown for part in (TOOLS["test"], "probe_code", "probe_result")):
            raise InputError(
                f"The chat template of {tokenizer.name} has no tools. Use a model that was made to call them, or set "
                "--env.tools false."
            )

    @cached_property
    def _template(self) -> Any:
        """A call's opening in backticks is only mentioned."""
        template = copy.deepcopy(self._given_template())
        calls = template["fields"].get("tool_calls", {})
        if literal := calls.pop("open", None):
            calls["open_pattern"] = "|".join(map(re.escape, [literal] if isinstance(literal, str) else literal))
        if "open_pattern" in calls:
            calls["open_pattern"] = f"{_UNQUOTED}(?:{calls['open_pattern']})"
        return template

    def _given_template(self) -> Any:
        """Few tokenizers bring their own yet, and TRL keeps one for each chat template that it knows."""
        backend = self._tokenizer.backend
        if own := getattr(backend, "response_template", None):
            return own
        extras.require("trl")
        from trl.chat_template_utils import add_response_schema

        try:
            template = copy.deepcopy(add_response_schema(copy.copy(backend)).response_template)
        except ValueError:
            return {"fields": {}}
        template["fields"].get("tool_calls", {}).update(_SPELLINGS.get(template.get("start_anchor"), {}))
        return template

    def require_parser(self) -> None:
        """Needed for sampled tokens. A chat API reads the calls itself."""
        if "tool_calls" not in self._template["fields"]:
            raise InputError(
                f"Neither transformers nor TRL can read the tool calls of {self._tokenizer.name}. Give its tokenizer a "
                "`response_template`, or for evaluation let the server read them, with --openai.api chat."
            )

    def read(self, prompt: Prompt, completion: Completion) -> Step | None:
        """None if the reply calls no tool."""
        whole = prompt.opening + self._tokenizer.decode(completion.tokens)  # some calls end with the end token
        try:
            message = self._tokenizer.backend.parse_response(whole, self._template, prefix="")
        except (ValueError, TypeError, KeyError, RecursionError) as error:  # its own message quotes the whole call
            return Step(text=completion.text, calls=(Call.unreadable(str(error.__cause__ or "it is malformed")),))
        if not message.get("tool_calls"):
            return None
        reasoning = message.get("reasoning_content") or message.get("thinking")
        text = (f"<think>\n{reasoning}\n</think>\n\n" if reasoning else "") + (message.get("content") or "")
        return Step(text=text, calls=tuple(map(Call.read, message["tool_calls"])))

    def written(self, completion: Completion, step: Step) -> Completion:
        """With tokens for its calls too, where they came already parsed."""
        before = self._tokenizer.rendered([_ASKED], SCHEMAS)
        after = self._tokenizer.rendered([_ASKED, step.messages(parsed=True)[0]], SCHEMAS, opens_reply=False)
        asked, whole = map(self._tokenizer.encode, (before, after.rstrip()))
        return replace(completion, tokens=whole[_shared(asked, whole) :])

    def continued(self, last: Prompt, completion: Completion, messages: Sequence[Message]) -> Prompt:
        """`last` and its completion, token for token, and then the results that follow the first of `messages`."""
        mark, (reply, *results) = uuid.uuid4().hex, messages
        if results[0]["role"] != "tool":
            return self._tokenizer.continued(last, completion, [*last.messages, *messages])
        calls = [c | {"function": c["function"] | {"arguments": {"code": mark}}} for c in reply["tool_calls"]]
        sketch = [_ASKED, {"role": "assistant", "content": "", "tool_calls": calls}]
        closing = self._tokenizer.rendered(sketch, SCHEMAS, opens_reply=False).rpartition(mark)[2].rstrip()
        text = self._tokenizer.rendered([*sketch, *results], SCHEMAS).rpartition(mark)[2]
        closing = closing[: _shared(closing, text)]
        between = self._tokenizer.encode(closing)[-1:] + self._tokenizer.encode(text[len(closing) :])
        # Models stop at the last token of their own turn, at the first of the next, or at another end token.
        if (end := completion.tokens[-1]) in between[:2]:
            del between[: between.index(end) + 1]
        elif {end, between[0]} <= self._tokenizer.special_ids:
            del between[0]
        tokens = last.tokens + completion.tokens + between
        return replace(last, messages=[*last.messages, *messages], tokens=tokens, opening=opened_reasoning(text))
