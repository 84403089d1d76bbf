"""What the model is told: the task, and after each turn its feedback. Shared by every trainer."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from kernelbench_env.config import ScoringSettings
from kernelbench_env.languages import language_named
from kernelbench_env.problem import Problem
from kernelbench_env.rollout.templates import Templates
from kernelbench_env.runs.records import Message
from kernelbench_env.submission import extract_code, strip_reasoning
from kernelbench_env.verdict import DeviceInfo, Status, Verdict

_PROSE_CHARS = 400
_HOTSPOTS = 3
_LEAST_SHARE = 0.01


class Prompts:
    def __init__(self, settings: ScoringSettings, device: DeviceInfo, folder: Path | None = None) -> None:
        self._templates = Templates(folder, language_named(device.language))
        parts = ("problem", "solution")
        example = {part: self._templates.text(f"examples/{device.language}/{part}.py").strip() for part in parts}
        self._variables = {"settings": settings, "device": device, "language": device.language, "example": example}
        self._variables["protocol"] = settings.rules

        # A broken template stops the start-up, rather than every rollout.
        self.messages(Problem(id="1/1", name="probe", level=1, source="class Model: ..."))
        for status in Status:
            timings = {"speedup": 1, "kernel_ms": 1, "reference_ms": 1} if status is Status.CORRECT else {}
            self.following([], "", Verdict.model_validate({"status": status, "feedback": "Probe.", **timings}))

    def messages(self, problem: Problem) -> list[Message]:
        """A system message, unless its template is blank, and the task."""
        variables = self._variables | {"problem": problem}
        task = {"role": "user", "content": self._templates.render("task.jinja", variables)}
        system = self._templates.render("system.jinja", variables, optional=True)
        return [{"role": "system", "content": system}, task] if system else [task]

    def following(
        self, messages: Sequence[Message], completion: str, verdict: Verdict, cut_off: bool = False
    ) -> list[Message]:
        return _following(self._templates, messages, completion, verdict, cut_off)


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
    templates: Templates, messages: Sequence[Message], completion: str, verdict: Verdict, cut_off: bool
) -> list[Message]:
    if verdict.status is Status.UNSCORED:  # its feedback describes our failure, which is not for the model
        verdict = verdict.model_copy(update={"feedback": ""})
    notable = sorted((spot for spot in verdict.hotspots if spot.share >= _LEAST_SHARE), key=lambda spot: -spot.share)
    variables = {"verdict": verdict, "cut_off": cut_off, "hotspots": notable[:_HOTSPOTS]}
    return [
        *messages,
        {"role": "assistant", "content": _as_remembered(completion)},
        {"role": "user", "content": templates.render("feedback.jinja", variables)},
    ]


def _as_remembered(completion: str) -> str:
    """The code exactly as it was scored, so that the feedback's line numbers point into it."""
    if (code := extract_code(completion)) is None:
        prose = strip_reasoning(completion).strip()
        return (prose if len(prose) <= _PROSE_CHARS else prose[:_PROSE_CHARS] + "...") or "(no answer)"
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`{3,}", code))])
    return f"{fence}python\n{code.rstrip()}\n{fence}"
