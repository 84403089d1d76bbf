"""The environment as an OpenEnv server: `reset` gives a prompt, and `step` takes a completion.

`scorer --openenv` mounts it under /openenv. Episodes are played over a WebSocket, where each reset and step takes a
place in the service's queue.
"""

import functools
import logging
import secrets
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import Field

from kernelbench_env.errors import InputError, KernelBenchEnvError
from kernelbench_env.integrations.grader import Grader
from kernelbench_env.problem import Problem
from kernelbench_env.problems import shuffled
from kernelbench_env.rollout.episode import Episode
from kernelbench_env.runs.tool_calls import Message
from kernelbench_env.scorers import Scorer, wire
from kernelbench_env.settings import Config
from kernelbench_env.system import extras
from kernelbench_env.verdict import Verdict

try:
    from fastapi import FastAPI, Request
    from fastapi.exceptions import RequestValidationError
    from fastapi.responses import JSONResponse
    from openenv.core.env_server import Action, Environment, HTTPEnvServer, Observation, State

    from kernelbench_env.scorers.service.app import Service
except ModuleNotFoundError as error:
    raise extras.not_installed(error.name, "openenv") from None

logger = logging.getLogger(__name__)

PATH = "/openenv"
_SESSIONS_PER_DEVICE = 256
# OpenEnv's others serve tools and task lists, which this environment lacks, and its /mcp opens sessions that never end.
_ROUTES = {"/ws", "/reset", "/state", "/schema", "/metadata", "/health", "/openapi.json"}
_NO_EPISODE = f"No episode is under way. Call reset first, on the same WebSocket at {PATH}/ws."


def mount(app: FastAPI, scorer: Scorer, config: Config) -> None:
    grader = Grader(scorer, config.env, config.servers)
    logger.info("Offering %d problems to OpenEnv.", len(grader.selection))
    server = HTTPEnvServer(
        functools.partial(KernelEnvironment, app.state.service, grader),
        KernelAction,
        KernelObservation,
        max_concurrent_envs=_SESSIONS_PER_DEVICE * scorer.device.count,
        env_name="kernelbench_env",
    )
    inner = FastAPI(title="kernelbench-env for OpenEnv", docs_url=None, redoc_url=None)
    server.register_routes(inner)
    inner.router.routes[:] = [route for route in inner.routes if getattr(route, "path", None) in _ROUTES]
    inner.post("/step")(_step_without_a_socket)
    for failure in (KernelBenchEnvError, RequestValidationError):
        inner.add_exception_handler(failure, _explain)
    app.mount(PATH, inner)


async def _step_without_a_socket() -> None:
    raise InputError(_NO_EPISODE)


class KernelAction(Action):
    completion: str = Field(description="The model's whole reply.")
    tool_calls: list[dict[str, Any]] | None = Field(None, description="Its calls, as OpenAI's chat API gives them.")
    tokens: int = Field(0, ge=0, description="Its length, for the length penalty.")


class KernelObservation(Observation):
    problem: str
    messages: list[Message] = Field(description="The conversation to sample the next completion from.")
    tools: list[dict[str, Any]] = Field(description="The schemas of those that it may call.")
    verdict: Verdict | None = Field(None, description="What became of the last completion, if that ended a turn.")


_Turn = Callable[..., Awaitable[KernelObservation]]


def _queued(turn: _Turn) -> _Turn:
    @functools.wraps(turn)
    async def admitted(self: "KernelEnvironment", /, *arguments: Any, **keywords: Any) -> KernelObservation:
        return await self.service.queue.admit(lambda: turn(self, *arguments, **keywords))

    return admitted


class KernelEnvironment(Environment):
    """One client's episodes. All clients share the grader."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, service: Service, grader: Grader) -> None:
        super().__init__()
        self.service = service
        self._grader = grader
        self._episode: Episode | None = None
        self._state = State()

    @property
    def state(self) -> State:
        return self._state

    @_queued
    async def reset_async(
        self,
        /,  # the keywords are the client's, and one may be `self`
        seed: int | None = None,
        episode_id: str | None = None,
        problem: str | None = None,
        held_out: bool = False,
        **unknown: Any,
    ) -> KernelObservation:
        """Equal seeds give the same problem, which is how a group's episodes share one."""
        self._episode = None
        if unknown or not isinstance(seed, int | None) or not isinstance(held_out, bool):
            raise InputError("reset takes an integer `seed`, a `problem`, an `episode_id` and a boolean `held_out`.")
        chosen = await (self._draw(seed, held_out) if problem is None else self._grader.selected(str(problem)))
        self._state = State(episode_id=str(episode_id or uuid.uuid4().hex), problem=chosen.id)
        self._episode = self._grader.episode(chosen)
        return KernelObservation(problem=chosen.id, messages=self._episode.messages, tools=self._episode.tools)

    @_queued
    async def step_async(self, action: KernelAction, timeout_s: float | None = None, **_: Any) -> KernelObservation:
        if (episode := self._episode) is None or episode.done:
            raise InputError(_NO_EPISODE)
        turn = await episode.step({"content": action.completion, "tool_calls": action.tool_calls}, action.tokens)
        self._state.step_count += 1
        if turn:
            for verdict in (turn.verdict, *(call.verdict for step in turn.steps for call in step.calls)):
                if verdict:
                    self.service.counts.count(verdict)
        return KernelObservation(
            problem=episode.problem.id,
            messages=episode.messages,
            tools=episode.tools,
            verdict=turn.verdict if turn else None,
            reward=turn.reward if turn else None,
            done=episode.done,
        )

    def reset(self, *_: Any, **__: Any) -> KernelObservation:
        raise InputError("This environment lives on its scorer's event loop. Await reset_async and step_async.")

    step = reset

    async def _draw(self, seed: int | None, held_out: bool) -> Problem:
        side = self._grader.split.held_out if held_out else self._grader.split.train
        for problem in shuffled(side, secrets.randbits(32) if seed is None else seed):
            if await self._grader.admits(problem):
                return await self._grader.grown(problem)
        return (await self._grader.problems(held_out))[0]  # raises, with the reasons


def _explain(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        error = wire.not_valid(error.errors())
    return JSONResponse({"detail": str(error)}, 422 if isinstance(error, InputError) else 503)
