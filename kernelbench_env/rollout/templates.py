"""The files of the `prompts` folder: the bundled ones, each replaced by the user's file of the same name."""

import os
import traceback
from pathlib import Path
from typing import Any

import jinja2

from kernelbench_env.errors import InputError
from kernelbench_env.resources import data_folder, read_text


class Templates:
    def __init__(self, folder: str | Path | None = None) -> None:
        bundled = data_folder("prompts")
        self._folders = [bundled] if folder is None else [_overrides(folder, bundled), bundled]
        self._jinja = jinja2.Environment(
            loader=jinja2.FunctionLoader(lambda name: (self.text(name), str(self.path(name)), None)),
            undefined=jinja2.StrictUndefined,
            autoescape=False,  # prompts are plain text, and escaping would corrupt the code in them
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )

    def path(self, name: str) -> Path:
        for folder in self._folders:
            if (folder / name).is_file():
                return folder / name
        raise jinja2.TemplateNotFound(name, f"there is no {name} in {' or '.join(map(str, self._folders))}")

    def text(self, name: str) -> str:
        return read_text(self.path(name))

    def render(self, name: str, variables: dict[str, Any], *, optional: bool = False) -> str:
        try:
            text = self._jinja.get_template(name).render(variables).strip()
        except InputError:
            raise
        except Exception as error:  # a template's expressions can raise anything
            reason = error.message if isinstance(error, jinja2.TemplateError) else error
            raise InputError(f"Cannot render the prompt template {self._locate(error) or name}: {reason}") from error
        if not (text or optional):
            raise InputError(f"The prompt template {self.path(name)} renders as nothing.")
        return text

    def _locate(self, error: Exception) -> str | None:
        """The innermost template line in a traceback, which Jinja rewrites to point into the templates."""
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            path = Path(frame.filename)
            if path.suffix != ".py" and any(path.is_relative_to(folder) for folder in self._folders):
                return f"{path}, line {frame.lineno}"
        return None


def _overrides(folder: str | Path, bundled: Path) -> Path:
    folder = Path(os.path.expanduser(folder)).absolute()
    if not os.path.isdir(folder):
        raise InputError(f"The prompts folder {folder} does not exist, or is not a folder.")
    templates = sorted(path.name for path in bundled.glob("*.jinja"))
    examples = [path.relative_to(bundled) for path in bundled.glob("examples/*/*.py")]
    if not any((folder / name).is_file() for name in (*map(Path, templates), *examples)):
        raise InputError(
            f"The prompts folder {folder} replaces nothing. Expected one of {', '.join(templates)}, "
            "or examples/LANGUAGE/problem.py and solution.py."
        )
    return folder
