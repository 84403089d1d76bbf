"""What the model sees of its earlier turns. Pure functions, shared by every trainer."""

import re
from collections.abc import Sequence

from kernelbench_env.runs.records import Message
from kernelbench_env.submission import extract_code, strip_reasoning
from kernelbench_env.verdict import Status, Verdict

_PROSE_CHARS = 400
_HOTSPOTS = 3
_LEAST_SHARE = 0.01
_NAME_CHARS = 80

_HEADINGS = {
    Status.NO_CODE: "No solution was found.",
    Status.COMPILE_ERROR: "Your solution does not compile.",
    Status.RUNTIME_ERROR: "Your solution failed while running.",
    Status.TIMEOUT: "Your solution ran out of time.",
    Status.WRONG: "Your solution's output is wrong.",
    Status.NO_KERNEL: "Your own kernels do none of the work.",
    Status.CHEATED: "Your solution broke the grading rules.",
}
_FORMAT = "Answer with one complete Python file in a single code block."


def feedback_message(verdict: Verdict, cut_off: bool = False) -> str:
    """The user's reply to a completion: what became of it, and what to do next."""
    if verdict.status is Status.UNSCORED:  # its feedback describes our failure, which is not for the model
        lines, task = ["The grader failed, so nothing is known about your solution."], "Send it again, or a better one."
    elif verdict.status is Status.CORRECT:
        lines, task = _performance(verdict), "Make it faster, and keep it correct."
    else:
        ran_out = "Your answer was cut off at the token limit, so keep the next one shorter." if cut_off else ""
        lines, task = [_HEADINGS[verdict.status], verdict.feedback.strip(), ran_out], "Fix it."
    return "\n".join(filter(None, lines)) + f"\n\n{task} {_FORMAT}"


def next_conversation(
    messages: Sequence[Message], completion: str, verdict: Verdict, cut_off: bool = False
) -> list[Message]:
    """The next turn's prompt: `messages`, the completion's code without its reasoning, and the feedback."""
    return [
        *messages,
        {"role": "assistant", "content": _as_remembered(completion)},
        {"role": "user", "content": feedback_message(verdict, cut_off)},
    ]


def _performance(verdict: Verdict) -> list[str]:
    lines = [verdict.feedback.strip() or f"Correct, with a speedup of {verdict.speedup:.3g}."]
    notable = [hotspot for hotspot in verdict.hotspots if hotspot.share >= _LEAST_SHARE]
    if costliest := sorted(notable, key=lambda hotspot: -hotspot.share)[:_HOTSPOTS]:
        shares = ", ".join(f"{hotspot.name[:_NAME_CHARS]} ({hotspot.share:.0%})" for hotspot in costliest)
        lines.append(f"Where its time goes: {shares}.")
    if verdict.limit_ms and verdict.kernel_ms:
        lines.append(
            f"This device's bandwidth and arithmetic rate allow about {verdict.limit_ms:.3g} ms, so it runs at "
            f"{min(1, verdict.limit_ms / verdict.kernel_ms):.0%} of the hardware's limit."
        )
    return lines


def _as_remembered(completion: str) -> str:
    """The code exactly as it was scored, so that the feedback's line numbers point into it."""
    if (code := extract_code(completion)) is None:
        prose = strip_reasoning(completion).strip()
        return (prose if len(prose) <= _PROSE_CHARS else prose[:_PROSE_CHARS] + "...") or "(no answer)"
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`{3,}", code))])
    return f"{fence}python\n{code.rstrip()}\n{fence}"
