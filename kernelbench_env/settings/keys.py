"""Keeps API keys from submissions, and out of what submissions say."""

import ctypes
import logging
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kernelbench_env.settings.loading import Config
from kernelbench_env.verdict import Verdict

logger = logging.getLogger(__name__)

_SHORTEST_KEY = 6  # placeholders such as `x` and `dummy` would blank out ordinary words
_TELLING_CHARS = 12
_ARGUMENTS_FIELD = 45  # of /proc/self/stat, counted from the one after the program's name


def hide_keys(config: Config) -> None:
    """Wipes keys from the command line that /proc shows, which a submission may be able to read."""
    keys = [key for key in _keys(config) if any(key in argument for argument in sys.argv[1:])]
    if not keys:
        return
    logger.warning(
        "A key or password was given as a flag. Other processes, submissions among them, may read it from the command "
        "line of whatever started this one. Put an API key in $OPENAI_API_KEY, or use a config file."
    )
    with suppress(OSError, ValueError):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        start, end = map(int, fields[_ARGUMENTS_FIELD : _ARGUMENTS_FIELD + 2])
        if 0 < start < end:
            line = ctypes.string_at(start, end - start)
            for key in map(os.fsencode, keys):
                line = line.replace(key, b"*" * len(key))
            ctypes.memmove(start, line, len(line))


def redacted(verdict: Verdict, config: Config) -> Verdict:
    """The verdict, less any key in the text that a submission had a hand in."""
    keys = _keys(config)
    named = {
        field: tuple(spot.model_copy(update={"name": masked(spot.name, keys)}) for spot in getattr(verdict, field))
        for field in ("hotspots", "left_to_torch")
    }
    texts = {field: masked(getattr(verdict, field), keys) for field in ("feedback", "findings")}
    return verdict.model_copy(update=texts | named)


def masked(text: str, keys: Iterable[str]) -> str:
    """Messages are clipped, so any telling part of a key counts."""
    pieces = {
        key[start : start + _TELLING_CHARS]
        for key in keys
        if len(key) >= _SHORTEST_KEY
        for start in range(max(1, len(key) - _TELLING_CHARS + 1))
    }
    if not pieces:
        return text
    pattern = f"(?=({'|'.join(map(re.escape, sorted(pieces, key=len, reverse=True)))}))"
    hidden = {index for match in re.finditer(pattern, text) for index in range(*match.span(1))}
    return "".join("*" if index in hidden else character for index, character in enumerate(text))


def _keys(config: Config) -> set[str]:
    keys = [server.api_key.get_secret_value() for server in config.servers if server.api_key]
    keys.append(os.getenv("OPENAI_API_KEY", "").strip())
    for url in (config.env.scorer, config.env.rollout_server_url, *(server.base_url for server in config.servers)):
        with suppress(ValueError):
            password = urlsplit(url or "").password or ""
            keys += [password, unquote(password)]
    return {key for key in keys if len(key) >= _SHORTEST_KEY}
