"""Answers tool calls. A tool is the scorer at the depth of the same name, so it sees nothing that a grade would not."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelbench_env.problem import Problem
from kernelbench_env.rollout.control_tokens import as_text
from kernelbench_env.rollout.prompts import Prompts
from kernelbench_env.runs.tool_calls import CODE, NOT_RUN, TOOLS, Call, Step
from kernelbench_env.scorers import Scorer
from kernelbench_env.settings import Config
from kernelbench_env.settings.keys import redacted
from kernelbench_env.system.tasks import run_all


@dataclass(frozen=True)
class Tools:
    scorer: Scorer
    config: Config
    prompts: Prompts

    async def call(self, problem: Problem, call: Call) -> Call:
        """With its result. A verdict that it already has, from a replay, is kept."""
        verdict = None
        if call.name is None:
            result = call.result.partition("\n")[0]  # a replayed one has been told of the calls left
        elif call.name not in TOOLS:
            result = f"There is no tool named {call.name}. The tools are {', '.join(TOOLS)}."
        elif call.code is None:
            result = f"The arguments must be a valid object with a string named `code`. {CODE}"
        else:
            verdict = call.verdict or redacted(await self.scorer.score(problem, call.code, call.name), self.config)
            result = self.prompts.result(verdict)
        return call.model_copy(update={"verdict": verdict, "result": result})

    async def answer(self, problem: Problem, step: Step, made: int, control_tokens: Sequence[str]) -> Step:
        """`made` is the number of calls before it in its turn. Malformed ones count, or a turn might never end."""
        left = max(0, self.config.env.max_tool_calls - made)
        calls = await run_all(self.call(problem, call) for call in step.calls[:left])
        calls += [call.model_copy(update={"verdict": None, "result": NOT_RUN}) for call in step.calls[left:]]
        results = [as_text(call.result, call.result, control_tokens) for call in calls]
        left -= len(calls)
        results[-1] += f"\nCalls left: {left}." if left > 0 else "\nNo calls are left. Answer now."
        named = (
            call.model_copy(update={"id": call.id or f"call{made + n:05}", "result": result})
            for n, (call, result) in enumerate(zip(calls, results, strict=True))
        )
        return Step(text=step.text, calls=tuple(named))
