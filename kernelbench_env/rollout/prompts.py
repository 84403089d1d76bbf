"""Renders the chat messages that ask for a kernel."""

import os
import traceback
from pathlib import Path

import jinja2

from kernelbench_env.config import ScoringSettings
from kernelbench_env.errors import InputError
from kernelbench_env.problem import Problem
from kernelbench_env.resources import data_folder, read_text
from kernelbench_env.verdict import DeviceInfo


class Prompts:
    """The bundled templates and worked examples, each replaced by the file of the same name in `folder`, if any."""

    def __init__(self, settings: ScoringSettings, device: DeviceInfo, folder: Path | None = None) -> None:
        bundled = data_folder("prompts")
        self._folders = [bundled] if folder is None else [_overrides(folder, bundled), bundled]
        self._jinja = jinja2.Environment(
            loader=jinja2.FunctionLoader(self._load),
            undefined=jinja2.StrictUndefined,
            autoescape=False,  # prompts are plain text, and escaping would corrupt the code in them
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        example = {
            part: self._load(f"examples/{device.language}/{part}.py")[0].strip() for part in ("problem", "solution")
        }
        self._variables = {"settings": settings, "device": device, "language": device.language, "example": example}
        self._check_templates()

    def messages(self, problem: Problem) -> list[dict[str, str]]:
        """A system message, unless its template is blank, and the task."""
        rendered = {"system": self._render("system.jinja", problem), "user": self._render("task.jinja", problem)}
        return [{"role": role, "content": content} for role, content in rendered.items() if content]

    def _check_templates(self) -> None:
        """A broken template stops the start-up, rather than every rollout."""
        probe = Problem(id="1/1", name="probe", level=1, source="class Model: ...")
        if not self._render("task.jinja", probe):
            raise InputError(f"The prompt template {self._load('task.jinja')[1]} renders as nothing.")
        self._render("system.jinja", probe)

    def _load(self, name: str) -> tuple[str, str, None]:
        for folder in self._folders:
            if (folder / name).is_file():
                return read_text(folder / name), str(folder / name), None
        raise jinja2.TemplateNotFound(name, f"there is no {name} in {' or '.join(map(str, self._folders))}")

    def _render(self, name: str, problem: Problem) -> str:
        try:
            return self._jinja.get_template(name).render(self._variables, problem=problem).strip()
        except InputError:
            raise
        except Exception as error:  # a template's expressions can raise anything
            reason = error.message if isinstance(error, jinja2.TemplateError) else error
            raise InputError(f"Cannot render the prompt template {self._locate(error) or name}: {reason}") from error

    def _locate(self, error: Exception) -> str | None:
        """The innermost template line in a traceback, which Jinja rewrites to point into the templates."""
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            path = Path(frame.filename)
            if path.suffix != ".py" and any(path.is_relative_to(folder) for folder in self._folders):
                return f"{path}, line {frame.lineno}"
        return None


def _overrides(folder: Path, bundled: Path) -> Path:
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
