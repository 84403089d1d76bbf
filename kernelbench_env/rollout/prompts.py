"""What the model is told: the task, and after each turn its feedback. Shared by every trainer."""

import functools
import itertools
import os
import re
import traceback
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from kernelbench_env.errors import InputError
from kernelbench_env.languages import BUNDLED, KernelLanguage, language_named
from kernelbench_env.problem import Problem
from kernelbench_env.problems.shown import imported_code
from kernelbench_env.rollout.control_tokens import as_text
from kernelbench_env.rollout.upstream_prompt import UpstreamPrompt
from kernelbench_env.runs.tool_calls import Message
from kernelbench_env.settings import EnvSettings
from kernelbench_env.sizes import free_sizes, has_workloads
from kernelbench_env.submission import extract_code, strip_reasoning
from kernelbench_env.system.resources import data_folder, read_text
from kernelbench_env.verdict import DeviceInfo, Hotspot, Status, Verdict

_EXAMPLE = ("problem.py", "solution.py", "backward.py")


class Templates:
    """The bundled files of the `prompts` folder, each replaced by the user's file of the same name."""

    def __init__(self, folder: str | Path | None = None, added: KernelLanguage | None = None) -> None:
        """Each language brings NAME.jinja and examples/NAME. `added` is the one in use, which may not be bundled."""
        bundled = data_folder("prompts")
        self._files: dict[str, Path | str] = {path.name: path for path in bundled.glob("*.jinja")}
        for language in (*BUNDLED.values(), *filter(None, [added])):
            self._files[f"{language.name}.jinja"] = language.instructions + '\n{% include "device.jinja" %}\n'
            self._files |= {f"examples/{language.name}/{part}": language.example / part for part in _EXAMPLE}
        self._folders = [bundled] if folder is None else [_overrides(folder, self._files), bundled]
        self._jinja = jinja2.Environment(
            loader=jinja2.FunctionLoader(self.load),
            undefined=jinja2.StrictUndefined,
            autoescape=False,  # prompts are plain text, and escaping would corrupt the code in them
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )

    def load(self, name: str) -> tuple[str, str, None]:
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
            raise InputError(f"The prompt template {self.load(name)[1]} renders as nothing.")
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


_PROSE_CHARS = 400
_HOTSPOTS = 3
_LEAST_SHARE = 0.01


class Prompts:
    def __init__(
        self, settings: EnvSettings, device: DeviceInfo, folder: Path | None = None, upstream: str | None = None
    ) -> None:
        """With `upstream`, the task is put as KernelBench puts it, and only the feedback is ours."""
        self._upstream = UpstreamPrompt(upstream, device.language, settings.precision) if upstream else None
        self.origin = f"this project's, with the templates in {folder}" if folder else "this project's"
        if self._upstream:
            self.origin = f"KernelBench's one-shot prompt, from {self._upstream.path}"
        self._templates = Templates(folder, language_named(device.language))
        parts = {"problem": "problem.py", "solution": "backward.py" if settings.gradients else "solution.py"}
        example = {part: self._templates.load(f"examples/{device.language}/{parts[part]}")[0].strip() for part in parts}
        self._variables = {"settings": settings, "device": device, "language": device.language, "example": example}
        self._varied = settings.shapes == "varied"
        self._variables["protocol"] = settings.rules

        # A broken template stops the start-up, rather than every rollout.
        self.messages(Problem(id="1/1", name="probe", level=1, source=example["problem"]))
        for verdict, cut_off in itertools.product(_probe_verdicts(), (False, True)):
            try:
                self.following([], "", verdict, cut_off)
                self.following([], "", verdict, cut_off, faster=verdict if verdict.speedup else None)
                self.result(verdict)
            except InputError as error:
                case = f"a `{verdict.status}` verdict" + (", for an answer that was cut off" if cut_off else "")
                raise InputError(f"{error}\nIt was tried on {case}.") from error

    def messages(self, problem: Problem) -> list[Message]:
        """A system message, unless its template is blank, and the task."""
        return about(problem, self._task(problem))

    def _task(self, problem: Problem) -> list[Message]:
        if self._upstream:
            return [{"role": "user", "content": self._upstream.text(problem.shown)}]
        variables = self._variables | {"problem": problem, "sizes": free_sizes(problem.source) if self._varied else []}
        variables["has_workloads"] = has_workloads(problem.source)
        variables["imported"] = imported_code(problem.shown)
        task = {"role": "user", "content": self._templates.render("task.jinja", variables)}
        system = self._templates.render("system.jinja", variables, optional=True)
        return [{"role": "system", "content": system}, task] if system else [task]

    def following(
        self,
        messages: Sequence[Message],
        completion: str,
        verdict: Verdict,
        cut_off: bool = False,
        control_tokens: Sequence[str] = (),
        faster: Verdict | None = None,
    ) -> list[Message]:
        return _following(self._templates, messages, completion, verdict, cut_off, control_tokens, faster)

    def result(self, verdict: Verdict) -> str:
        """What a tool gives."""
        return self._templates.render("tool.jinja", _shown(verdict))


def about(problem: Problem, messages: Sequence[Message], control_tokens: Sequence[str] = ()) -> list[Message]:
    """The messages, in which whatever came from the problem is only text."""
    untrusted = "\n".join((problem.id, problem.name, problem.shown, imported_code(problem.shown)))
    return [{**message, "content": as_text(message["content"], untrusted, control_tokens)} for message in messages]


def _probe_verdicts() -> Iterator[Verdict]:
    """Every status, and a correct verdict both without and with the figures that are optional."""
    yield from (Verdict(status=status, feedback="Probe.") for status in Status if status is not Status.CORRECT)
    yield (correct := Verdict(status=Status.CORRECT, feedback="Probe.", speedup=1, kernel_ms=1, reference_ms=1))
    figures = dict.fromkeys(("limit_ms", "uncertainty", "own_work", "own_speedup", "own_share", "device_speedup"), 0.5)
    figures["own_uncertainty"] = 0.5
    lists = dict.fromkeys(("hotspots", "left_to_torch"), (Hotspot(name="probe", share=0.5),) * 2)
    yield correct.model_copy(update=figures | lists)


def next_conversation(
    messages: Sequence[Message],
    completion: str,
    verdict: Verdict,
    cut_off: bool = False,
    *,
    prompts: str | Path | None = None,
) -> list[Message]:
    """The next turn's prompt: `messages`, the completion's code without its reasoning, and the feedback.

    `prompts` is a folder that may hold a `feedback.jinja`, as for the setting of that name.
    """
    return _following(_templates(prompts), messages, completion, verdict, cut_off)


_templates = functools.cache(Templates)


def _following(
    templates: Templates,
    messages: Sequence[Message],
    completion: str,
    verdict: Verdict,
    cut_off: bool,
    control_tokens: Sequence[str] = (),
    faster: Verdict | None = None,
) -> list[Message]:
    variables = _shown(verdict) | {"cut_off": cut_off, "faster": faster}
    said = verdict.model_dump_json().replace('\\"', '"')  # some control tokens hold a quote
    answer, feedback = _as_remembered(completion), templates.render("feedback.jinja", variables)
    return [
        *messages,
        {"role": "assistant", "content": as_text(answer, answer, control_tokens)},
        {"role": "user", "content": as_text(feedback, said, control_tokens)},
    ]


def _shown(verdict: Verdict) -> dict[str, Any]:
    """A template's variables. Expected values are not for the model, nor is the text that describes our failure."""
    hidden = ("values", "feedback", "findings") if verdict.status is Status.UNSCORED else ("values",)
    notable = sorted((spot for spot in verdict.hotspots if spot.share >= _LEAST_SHARE), key=lambda spot: -spot.share)
    return {"verdict": verdict.model_copy(update=dict.fromkeys(hidden, "")), "hotspots": notable[:_HOTSPOTS]}


def _as_remembered(completion: str) -> str:
    """The code as it was scored, so that the feedback's line numbers point into it."""
    if (code := extract_code(completion)) is None:
        prose = strip_reasoning(completion).strip()
        return (prose if len(prose) <= _PROSE_CHARS else prose[:_PROSE_CHARS] + "...") or "(no answer)"
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`{3,}", code))])
    return f"{fence}python\n{code.rstrip()}\n{fence}"
