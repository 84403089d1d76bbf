"""Defaults, then a YAML file in Atropos's layout, then `--env.KEY` and `--openai.KEY` flags."""

import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from kernelbench_env.errors import InputError
from kernelbench_env.resources import data_folder
from kernelbench_env.settings.document import normal_key, place_of, read_document
from kernelbench_env.settings.environment import EnvSettings
from kernelbench_env.settings.server import ServerSettings
from kernelbench_env.settings.urls import without_credentials

Model = TypeVar("Model", bound=BaseModel)

SECTIONS: dict[str, type[BaseModel]] = {"env": EnvSettings, "openai": ServerSettings}
_SWITCHED_OFF = ("slurm", "testing")  # most Atropos configs carry these two, set to false
_TOP_LEVEL = (*_SWITCHED_OFF, "max_n_completions")


@dataclass(frozen=True)
class Config:
    env: EnvSettings
    servers: Sequence[ServerSettings]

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
        elif equals:
            flags[key] = value
        else:
            flags[key] = pending.pop(0) if pending and not pending[0].startswith("--") else None
    return flags, rest


def load_config(file_or_name: str | None = None, flags: Mapping[str, str | None] | None = None) -> Config:
    document = _mapping(file_or_name, read_document(_locate(file_or_name))) if file_or_name else {}
    overrides: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
    for key, text in (flags or {}).items():
        section, _, name = key.partition(".")
        if section in SECTIONS:
            overrides[section][name] = _flag_value(section, name, text)
        else:
            document[key] = text

    for key, value in document.items():
        if key not in (*SECTIONS, *_TOP_LEVEL):
            raise InputError(place_of(key) + _unknown(key))
        if key in _SWITCHED_OFF and str(value).lower() != "false":
            raise InputError(f"{key}: only false is supported. List the servers under `openai:`, or use env.replay.")

    listed = document.get("openai")
    shared = {key: document[key] for key in _TOP_LEVEL if key in document and key not in _SWITCHED_OFF}
    servers = [
        _validate(ServerSettings, "openai", shared | _mapping("openai", entry), overrides["openai"])
        for entry in (listed if isinstance(listed, list) and listed else [listed or None])
    ]
    return Config(_validate(EnvSettings, "env", _mapping("env", document.get("env")), overrides["env"]), servers)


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


def _flag_value(section: str, name: str, text: str | None) -> Any:
    field = SECTIONS[section].model_fields.get(name)
    if field is None:
        raise InputError(_unknown(f"{section}.{name}"))
    if text is None:
        if field.annotation is not bool:
            raise InputError(f"--{section}.{name} needs a value")
        return True
    if text in ("", "null", "None") and type(None) in get_args(field.annotation):
        return None
    if text.startswith("[") and text.endswith("]"):
        return [part.strip(" '\"") for part in text[1:-1].split(",")]
    return text


def _validate(model: type[Model], section: str, written: dict[str, Any], flags: dict[str, Any]) -> Model:
    try:
        return model.model_validate(written | flags)
    except ValidationError as invalid:
        places: dict[object, str] = {(key,): place_of(key) for key in written if key not in flags}
        lines = [places.get(error["loc"][:1], "") + _explain(section, error) for error in invalid.errors()]
        raise InputError("\n".join(lines)) from None


def _explain(section: str, error: Mapping[str, Any]) -> str:
    key = ".".join([section, *map(str, error["loc"])])
    if error["type"] == "extra_forbidden":
        return _unknown(key)
    message = error["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    quotable = error["loc"] and not key.endswith(("api_key", "_url"))
    return f"{key}: {message}" + (f" (got {without_credentials(repr(error['input']))})" if quotable else "")


def _unknown(key: str) -> str:
    key = key.split(":")[0]  # `api_key:VALUE` without the space is one key to YAML
    known = [*SECTIONS, *(f"{section}.{name}" for section, model in SECTIONS.items() for name in model.model_fields)]
    guess = _closest(key, known)
    return f"{key}: no such setting." + (f" Did you mean {guess}?" if guess else "")


def _closest(key: str, known: Iterable[str]) -> str | None:
    """Compares last parts, so that a key in the wrong section is found too."""
    by_name: dict[str, str] = {}
    for candidate in known:
        if candidate != key:
            by_name.setdefault(candidate.rpartition(".")[2], candidate)
    matches = difflib.get_close_matches(key.rpartition(".")[2].lower(), by_name, n=1)
    return by_name[matches[0]] if matches else None
