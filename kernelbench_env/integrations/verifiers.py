"""Whole episodes in verifiers, which prime-rl trains on.

verifiers plays each episode apart from its group, so speeds are not tied. An episode with nothing to teach fails, which
is how prime-rl is told to leave it out.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import httpx
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.compaction import CONTEXT_OVERFLOW_MARKERS

from kernelbench_env.errors import HostError
from kernelbench_env.inference.policy import Completion
from kernelbench_env.integrations.grader import BlockingGrader
from kernelbench_env.integrations.replies import reply_text
from kernelbench_env.integrations.workers import require_shared, worker_grader
from kernelbench_env.problem import Problem
from kernelbench_env.rollout.credit import episode_rewards
from kernelbench_env.rollout.episode import figures
from kernelbench_env.runs.tool_calls import SCHEMAS

_SCORER_KEY = "taskset.settings.scorer"


class KernelData(vf.TaskData):
    problem: Problem
    tools: bool = False


class KernelTask(vf.Task[KernelData]):
    pass


class KernelTasksetConfig(vf.TasksetConfig):
    settings: dict[str, Any] = {}  # noqa: RUF012
    """`config`, and any of the `env:` keys."""
    held_out: bool = False


class KernelTaskset(vf.Taskset[KernelTask, KernelTasksetConfig]):
    def load(self) -> Iterator[KernelTask]:
        grader = BlockingGrader(**self.config.settings)
        require_shared(grader.settings, _SCORER_KEY)
        with grader:
            asked = [(problem, grader.messages(problem)) for problem in grader.problems(self.config.held_out)]
        for problem, messages in asked:
            said = {message["role"]: message["content"] for message in messages}
            prompt = {"prompt": said["user"], "system_prompt": said.get("system")}
            data = KernelData(name=problem.id, problem=problem, tools=grader.settings.tools, **prompt)
            yield KernelTask(data, self.config.task)


class KernelEnvConfig(vf.EnvConfig):
    # The harness runs no code, so it needs no sandbox.
    agent: vf.AgentConfig = vf.AgentConfig(runtime=vf.SubprocessConfig())


class KernelEnv(vf.Env[KernelEnvConfig]):
    async def run(self, task: KernelTask, agents: vf.Agents) -> None:
        grader = await worker_grader(self.config.taskset.settings, _SCORER_KEY)
        episode, feedback = grader.episode(task.data.problem), None
        async with agents.agent.interaction(task) as chat:
            while not episode.done and not (await chat.turn(feedback)).terminated:
                call, reply = chat.trace.calls[-1], chat.trace.assistant_messages[-1]
                if call.finish_reason is None:
                    episode.abort()
                    break
                cut_off, length = call.finish_reason == "length", call.usage.completion_tokens if call.usage else 0
                completion = Completion(reply_text(reply.model_dump(), cut_off), [], None, cut_off)
                await episode.step(completion.as_sent(message_to_wire(reply)), length)
                feedback = [*itertools.takewhile(lambda m: m["role"] != "assistant", episode.messages[::-1])][::-1]
            if not episode.done:
                # Without a fault, it is the model's context or one of verifiers's own limits that has run out.
                if chat.trace.errors or chat.trace.is_timeout:
                    episode.abort()
                else:
                    await episode.out_of_context()
        [reward] = await episode_rewards([episode.turns], grader.settings)
        if reward is None:
            raise HostError("The episode has no reward, since a turn was unscored, aborted or ignored.")
        chat.trace.record_reward("kernel", reward)
        chat.trace.record_metrics(figures(episode.turns))


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """One request for each reply. verifiers's `null` harness would install a program, and start it for every reply."""

    APPENDS_SYSTEM_PROMPT = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: Any, data: KernelData
    ) -> vf.ProgramResult:
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        messages += [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(message_to_wire, prompt)
        body = {"model": ctx.model, "messages": messages} | ({"tools": SCHEMAS} if data.tools else {})
        async with httpx.AsyncClient(
            timeout=None, trust_env=False, headers={"Authorization": f"Bearer {secret}"}
        ) as http:
            answer = await http.post(f"{endpoint}/chat/completions", json=body)
        # verifiers would leave out an episode that fails here, so a model could escape its reward by writing more.
        full = answer.status_code in (400, 413) and any(
            mark in answer.text.casefold() for mark in CONTEXT_OVERFLOW_MARKERS
        )
        return vf.ProgramResult(exit_code=int(answer.is_error and not full), stdout="", stderr=answer.text)
