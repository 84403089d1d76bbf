"""Keeps what problems and submissions say from becoming a chat template's control tokens.

It is the text that is changed, because a chat API or another trainer tokenizes messages out of our reach. A space
after a token's first character undoes it for any tokenizer, and leaves code such as `x[INST]` meaning what it did.
"""

import re
from collections.abc import Iterable

# Those of the common model families, for where the tokenizer is not known.
_COMMON = (
    r"<[|\uff5c][^\s<>]{1,60}>|<\w{1,60}\|>"
    r"|</?(?:s|bos|eos|sop|eop|pad|unk|think|thinking|thought|reasoning|tools|tool_\w{1,30}|\w{1,20}:\w{1,30}"
    r"|system|user|assistant|image|video|audio|(?:start|end)_of_\w{1,30}|SPECIAL_\d{1,5}|extra_id_\d{1,5})>|<</?SYS>>"
    r"|\[/?(?:INST|SYSTEM_PROMPT|THINK|AVAILABLE_TOOLS|TOOL_[A-Z]{1,20}|ARGS|MODEL_SETTINGS|IMG|[gs]MASK)\]"
    r"|\]~!?b[\[\]]|\[e~\[|◁/?think▷"
)


def as_text(message: str, untrusted: str, own: Iterable[str] = ()) -> str:
    """The message, with each control token that stands in `untrusted` broken up. `own` are those of its tokenizer.

    Other tokens stay, since a user's template may name one on purpose.
    """
    found = {*re.findall(f"(?=({_COMMON}))", untrusted), *(token for token in own if token in untrusted)}
    if not found:
        return message
    return re.sub(f"(?=(?:{'|'.join(map(re.escape, found))}))(?s:.)", r"\g<0> ", message)
