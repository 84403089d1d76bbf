"""The files of the `prompts` folder: the bundled ones, each replaced by the user's file of the same name."""

import os
import traceback
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jinja2

from kernelbench_env.errors import InputError
from kernelbench_env.languages import BUNDLED, KernelLanguage
from kernelbench_env.resources import data_folder, read_text

_EXAMPLE = ("problem.py", "solution.py")


class Templates:
    def __init__(self, folder: str | Path | None = None, added: KernelLanguage | None = None) -> None:
        """Each language brings NAME.jinja and examples/NAME. `added` is the one in use, which may not be bundled."""
        bundled = data_folder("prompts")
        self._files: dict[str, Path | str] = {path.name: path for path in bundled.glob("*.jinja")}
        for language in (*BUNDLED.values(), *filter(None, [added])):
            self._files[f"{language.name}.jinja"] = language.instructions + '\n{% include "device.jinja" %}\n'
            self._files |= {f"examples/{language.name}/{part}": language.example / part for part in _EXAMPLE}
        self._folders = [bundled] if folder is None else [_overrides(folder, self._files), bundled]
        self._jinja = jinja2.Environment(
            loader=jinja2.FunctionLoader(self._load),
            undefined=jinja2.StrictUndefined,
            autoescape=False,  # prompts are plain text, and escaping would corrupt the code in them
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )

    def text(self, name: str) -> str:
        return self._load(name)[0]

    def _load(self, name: str) -> tuple[str, str, None]:
        found = next((folder / name for folder in self._folders if (folder / name).is_file()), self._files.get(name))
        if found is None:
            raise jinja2.TemplateNotFound(name, f"there is no {name} in {' or '.join(map(str, self._folders))}")
        return (read_text(found), str(found), None) if isinstance(found, Path) else (found, name, None)

    def render(self, name: str, variables: dict[str, Any], *, optional: bool = False) -> str:
        try:
            text = self._jinja.get_template(name).render(variables).strip()
        except InputError:
            raise
        except Exception as error:  # a template's expressions can raise anything
            reason = error.message if isinstance(error, jinja2.TemplateError) else error
            raise InputError(f"Cannot render the prompt template {self._locate(error) or name}: {reason}") from error
        if not (text or optional):
            raise InputError(f"The prompt template {self._load(name)[1]} renders as nothing.")
        return text

    def _locate(self, error: Exception) -> str | None:
        """The innermost template line in a traceback, which Jinja rewrites to point into the templates."""
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            path = Path(frame.filename)
            if path.suffix != ".py" and any(path.is_relative_to(folder) for folder in self._folders):
                return f"{path}, line {frame.lineno}"
        return None


def _overrides(folder: str | Path, names: Collection[str]) -> Path:
    folder = Path(os.path.expanduser(folder)).absolute()
    if not os.path.isdir(folder):
        raise InputError(f"The prompts folder {folder} does not exist, or is not a folder.")
    if not any((folder / name).is_file() for name in names):
        templates = sorted(name for name in names if name.endswith(".jinja"))
        raise InputError(
            f"The prompts folder {folder} replaces nothing. Expected one of {', '.join(templates)}, "
            "or examples/LANGUAGE/problem.py and solution.py."
        )
    return folder
