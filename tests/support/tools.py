"""Tool calls as models make them, and the same four attempts for every way of calling."""

import json

from kernelbench_env.examples import KINDS, example_answers
from kernelbench_env.submission import extract_code


def call(name, code):
    """In the syntax of the `bytes` tokenizer."""
    return f"<tool_call>{json.dumps({'name': name, 'arguments': {'code': code}})}</tool_call>"


def calling(name, code):
    """As a chat API's message."""
    function = {"name": name, "arguments": json.dumps({"code": code})}
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "c1", "type": "function", "function": function}],
    }


ANSWERS = dict(zip(KINDS, example_answers("cpp")["starter/relu"], strict=True))
_CODE = {kind: extract_code(answer) for kind, answer in ANSWERS.items()}
_CRASH = _CODE["good"].replace("        return ", "        __import__('ctypes').string_at(8)\n        return ")
ATTEMPTS = [
    ("compile", _CODE["broken"], "Status: compile_error", "error"),
    ("test", _CRASH, "Status: runtime_error", "Segmentation fault"),
    ("test", _CODE["wrong"], "Status: wrong", "differ"),
    ("profile", _CODE["good"], "Status: correct", "of the hardware's limit"),
]
"""For starter/relu on the CPU: a tool, its code, and two things that the result must say."""
