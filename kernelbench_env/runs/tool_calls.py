"""The tools that a model may call before it answers, and the record of its calls."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from pydantic import Field

from kernelbench_env.verdict import Depth, Record, Verdict

Message = dict[str, Any]
"""As OpenAI's chat API takes it."""

TOOLS: dict[Depth, str] = {
    "compile": "Builds a solution without running it, and gives the first error.",
    "test": "Builds a solution and checks its output on hidden inputs. It takes no times.",
    "profile": "Checks and times a solution, and looks for the cause of a fault or for what limits its speed.",
}
CODE = "One complete Python file: imports, kernels and ModelNew."
NOT_RUN = "Not run."
"""How the result of a call past the limit begins."""
_PARAMETERS = {"type": "object", "properties": {"code": {"type": "string", "description": CODE}}, "required": ["code"]}
SCHEMAS: list[dict[str, Any]] = [
    {"type": "function", "function": {"name": name, "description": description, "parameters": _PARAMETERS}}
    for name, description in TOOLS.items()
]


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()  # JSON can carry a lone surrogate, which nothing else takes


class Call(Record):
    id: str = ""
    name: str | None = Field(None, description="Null if the reply's calls could not be read.")
    code: str | None = Field(None, description="Null if the arguments held none.")
    verdict: Verdict | None = Field(None, description="Null if it was not run.")
    result: str = Field("", description="What the model was told.")

    @classmethod
    def read(cls, call: Any) -> Self:
        """From an entry of a message's `tool_calls`, however malformed. Its arguments are JSON text, or parsed."""
        given = call if isinstance(call, dict) else {}
        function = given["function"] if isinstance(given.get("function"), dict) else {}
        arguments = function.get("arguments")
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        code = arguments.get("code") if isinstance(arguments, dict) else None
        return cls(
            id=_storable(str(given.get("id") or "")),
            name=_storable(str(function.get("name") or "unnamed"))[:64],
            code=_storable(code) if isinstance(code, str) else None,
        )

    @classmethod
    def unreadable(cls, reason: str) -> Self:
        return cls(result=f"The tool call could not be read: {_storable(reason)[:200]}. Send it again.")


class Step(Record):
    """A reply that called tools."""

    text: str = Field("", description="What it said beside its calls, reasoning included. All of it, if unreadable.")
    calls: tuple[Call, ...] = Field(min_length=1)

    def messages(self, shown: Callable[[str], str] = str, parsed: bool = False) -> list[Message]:
        """The reply and its results. `shown` rewrites what the model wrote. Chat templates want arguments `parsed`."""
        reply = {"role": "assistant", "content": shown(self.text)}
        if self.calls[0].name is None:  # a tool's message must follow a call
            return [reply | {"content": reply["content"] or "..."}, {"role": "user", "content": self.calls[0].result}]
        calls, results = [], []
        for call in self.calls:
            name, arguments = shown(call.name or ""), {} if call.code is None else {"code": shown(call.code)}
            function = {"name": name, "arguments": arguments if parsed else json.dumps(arguments)}
            calls.append({"id": call.id, "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": call.id, "name": name, "content": call.result})
        return [{**reply, "tool_calls": calls}, *results]
