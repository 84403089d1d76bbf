"""Defaults, then a YAML file in Atropos's layout, then `--env.KEY` and `--openai.KEY` flags.

A file's keys remember where they stand, so that a message can name the line.
"""

import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from kernelbench_env.errors import InputError
from kernelbench_env.settings.environment import EnvSettings
from kernelbench_env.settings.inference import ServerSettings
from kernelbench_env.settings.train import TrainSettings
from kernelbench_env.settings.urls import without_credentials
from kernelbench_env.system.resources import data_folder, read_text

Model = TypeVar("Model", bound=BaseModel)

Sections = Mapping[str, type[BaseModel]]

SECTIONS: Sections = {"env": EnvSettings, "openai": ServerSettings, "train": TrainSettings}
_SWITCHED_OFF = ("slurm", "testing")  # most Atropos configs carry these two, set to false
_TOP_LEVEL = (*_SWITCHED_OFF, "max_n_completions")
_PASSED_ON = ("train.vllm_args", "train.trainer_args")  # their values are flags, which add up, and may hold a token
_OTHER_NAMES = {"model": "model_name", "url": "base_url", "steps": "total_steps", "lr": "learning_rate"}


@dataclass(frozen=True)
class Config:
    env: EnvSettings
    servers: Sequence[ServerSettings]
    train: TrainSettings = field(default_factory=TrainSettings)

    @property
    def sections(self) -> Sections:
        """A subclass of the environment may have `env` keys of its own."""
        return {**SECTIONS, "env": type(self.env)}

    def without_secrets(self) -> dict[str, Any]:
        """In the layout that `load_config` reads."""

        def plain(settings: BaseModel) -> dict[str, Any]:
            values = settings.model_dump(mode="json").items()
            return {key: without_credentials(value) if isinstance(value, str) else value for key, value in values}

        return {"env": plain(self.env), "openai": [plain(server) for server in self.servers]}


def split_flags(arguments: Sequence[str]) -> tuple[dict[str, str | None], list[str]]:
    """The settings among the arguments, by dotted key, and the rest. A flag without a value maps to None."""
    flags: dict[str, str | None] = {}
    rest: list[str] = []
    pending = list(arguments)
    while pending:
        argument = pending.pop(0)
        name, equals, value = argument.partition("=")
        key = normal_key(name.removeprefix("--"))
        if not name.startswith("--") or not ("." in key or key in _TOP_LEVEL):
            rest.append(argument)
        elif key in _PASSED_ON and (equals or pending):
            flags[key] = f"{flags.get(key) or ''} {value if equals else pending.pop(0)}".strip()
        elif equals:
            flags[key] = value
        else:
            flags[key] = pending.pop(0) if pending and not pending[0].startswith("--") else None
    return flags, rest


def load_config(
    file_or_name: str | None = None, flags: Mapping[str, str | None] | None = None, *, defaults: Config | None = None
) -> Config:
    defaults = defaults or Config(EnvSettings(), [ServerSettings()])
    sections = defaults.sections
    document = _mapping(file_or_name, read_document(_locate(file_or_name))) if file_or_name else {}
    overrides: dict[str, dict[str, Any]] = {section: {} for section in sections}
    for key, text in (flags or {}).items():
        section, _, name = key.partition(".")
        if section in sections:
            overrides[section][name] = _flag_value(sections, section, name, text)
        else:
            document[key] = text

    for key, value in document.items():
        if key not in (*sections, *_TOP_LEVEL):
            raise InputError(place_of(key) + _unknown(key, sections))
        if key in _SWITCHED_OFF and str(value).lower() != "false":
            raise InputError(f"{key}: only false is supported. List the servers under `openai:`, or use env.replay.")

    def validated(section: str, default: Model, written: dict[str, Any]) -> Model:
        preset = {name: getattr(default, name) for name in default.model_fields_set if name not in written}
        try:
            return default.model_validate(preset | written | overrides[section])
        except ValidationError as invalid:
            places: dict[object, str] = {(key,): place_of(key) for key in written if key not in overrides[section]}
            lines = [places.get(e["loc"][:1], "") + _explain(section, e, sections) for e in invalid.errors()]
            raise InputError("\n".join(lines)) from None

    listed = document.get("openai")
    shared = {key: document[key] for key in _TOP_LEVEL if key in document and key not in _SWITCHED_OFF}
    if isinstance(listed, list) and listed:
        pairs = [(defaults.servers[0], entry) for entry in listed]
    else:
        pairs = [(server, listed or None) for server in defaults.servers]
    servers = [validated("openai", server, shared | _mapping("openai", entry)) for server, entry in pairs]
    env = validated("env", defaults.env, _mapping("env", document.get("env")))
    return Config(env, servers, validated("train", defaults.train, _mapping("train", document.get("train"))))


def _locate(file_or_name: str) -> Path:
    shipped = {path.stem: path for path in sorted(data_folder("configs").glob("*.yaml"))}
    path = Path(os.path.expanduser(file_or_name))
    if os.path.exists(path) and not path.is_dir():
        return path
    if found := shipped.get(file_or_name.lower().removesuffix(".yaml")):
        return found
    raise InputError(f"--config: {file_or_name} is neither a file nor one of {', '.join(shipped)}")


def _mapping(where: str, value: Any) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise InputError(f"{where}: expected `key: value` lines")
    return value or {}


def _flag_value(sections: Sections, section: str, name: str, text: str | None) -> Any:
    field = sections[section].model_fields.get(name)
    if field is None:
        raise InputError(_unknown(f"{section}.{name}", sections))
    if text is None:
        if field.annotation is not bool:
            raise InputError(f"--{section}.{name} needs a value")
        return True
    if text in ("", "null", "None") and type(None) in get_args(field.annotation):
        return None
    if text.startswith("[") and text.endswith("]"):
        return [part.strip(" '\"") for part in text[1:-1].split(",")]
    return text


def _explain(section: str, error: Mapping[str, Any], sections: Sections) -> str:
    key = ".".join([section, *map(str, error["loc"])])
    if error["type"] == "extra_forbidden":
        return _unknown(key, sections)
    message = error["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    quotable = error["loc"] and not key.endswith(("api_key", "_url", *_PASSED_ON))
    return f"{key}: {message}" + (f" (got {without_credentials(repr(error['input']))})" if quotable else "")


def _unknown(key: str, sections: Sections) -> str:
    key = key.split(":")[0]  # `api_key:VALUE` without the space is one key to YAML
    guess = closest_setting(key, sections)
    return f"{key}: no such setting." + (f" Did you mean {guess}?" if guess else "")


def closest_setting(key: str, sections: Sections = SECTIONS) -> str | None:
    """Compares last parts, so that a key in the wrong section is found too."""
    known = [*sections, *(f"{section}.{name}" for section, model in sections.items() for name in model.model_fields)]
    by_name: dict[str, str] = {}
    for candidate in known:
        if candidate != key:
            by_name.setdefault(candidate.rpartition(".")[2], candidate)
    name = normal_key(key.rpartition(".")[2])
    matches = difflib.get_close_matches(_OTHER_NAMES.get(name, name), by_name, n=1)
    return by_name[matches[0]] if matches else None


class _Key(str):
    place: str


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        sections = [value for _, value in node.value] if isinstance(node, yaml.MappingNode) else []
        servers = [entry for section in sections if isinstance(section, yaml.SequenceNode) for entry in section.value]
        self._of_settings = {node, *sections, *servers}
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        if node not in self._of_settings:  # the keys inside a setting's value are the user's data
            return super().construct_mapping(node, deep)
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
