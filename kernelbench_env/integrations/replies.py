"""A completion's text, from a trainer that gives chat messages and no tokens."""

from collections.abc import Mapping
from typing import Any


def reply_text(message: Mapping[str, Any], cut_off: bool) -> str:
    """Text that was cut off may be reasoning whose tag we never saw, so it counts only from a closing tag on."""
    doubtful = cut_off and not (message.get("reasoning_content") or message.get("thinking"))
    return ("<think>" if doubtful else "") + (message.get("content") or "")
