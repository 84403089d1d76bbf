"""Reads a config file. Its keys remember where they stand, so that a message can name the line."""

from pathlib import Path
from typing import Any

import yaml

from kernelbench_env.errors import InputError
from kernelbench_env.resources import read_text


class _Key(str):
    place: str


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        written: dict[str, _Key] = {}
        for name in (name for name, _ in node.value if isinstance(name, yaml.ScalarNode)):
            key = _Key(normal_key(name.value))
            key.place = f"{self.name}, line {name.start_mark.line + 1}: "
            if written.setdefault(key, key) is not key:  # PyYAML would keep the last, and drop a whole section
                raise InputError(f"{key.place}{key.partition(':')[0]} is given twice")
        values = {normal_key(str(name)): value for name, value in super().construct_mapping(node, deep).items()}
        return {written.get(name, name): value for name, value in values.items()}


def normal_key(text: str) -> str:
    return text.lower().replace("-", "_")


def place_of(key: str) -> str:
    """The start of a message about a key: `FILE, line N: `, or nothing for a flag."""
    return key.place if isinstance(key, _Key) else ""


def read_document(path: Path) -> Any:
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # text copied from a web page is indented with these
    try:
        loader = _Loader(text)
        loader.name = str(path)
        return loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        # The parser's own message quotes the line, which may hold an API key.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise InputError(f"{path}: not valid YAML") from None
