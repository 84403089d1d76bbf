"""KernelGYM's routes, so that its clients can use the service unchanged. `scorer --kernelgym` mounts them.

A task has `completed` when the kernel got a verdict, however bad, and has `failed` when the fault is not the kernel's.
It holds a place in the service's queue until then, and outlives its request, since clients come back to poll for it.
"""

import asyncio
import contextlib
import itertools
import time
from datetime import UTC, datetime
from typing import Any, Literal

from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel, Field, ValidationError

from kernelbench_env.errors import InputError, KernelBenchEnvError
from kernelbench_env.problem import Problem
from kernelbench_env.scorers import Scorer, wire
from kernelbench_env.scorers.service.app import Service
from kernelbench_env.settings import Config
from kernelbench_env.settings.keys import redacted
from kernelbench_env.verdict import Status, Verdict

KEPT_RESULTS = 10_000

_DECOYS = (Status.NO_KERNEL, Status.CHEATED)
_ERROR_CODES = {
    Status.NO_CODE: "VALIDATION_ERROR",
    Status.COMPILE_ERROR: "COMPILATION_ERROR",
    Status.RUNTIME_ERROR: "RUNTIME_ERROR",
    Status.TIMEOUT: "TIMEOUT_ERROR",
    Status.WRONG: "CORRECTNESS_ERROR",
    **dict.fromkeys(_DECOYS, "CORRECTNESS_ERROR"),
}

Result = dict[str, Any]


def mount(app: FastAPI, scorer: Scorer, config: Config) -> None:
    service: Service = app.state.service
    tasks = _Tasks(service, scorer, config)
    service.more_health = tasks.health
    app.post("/evaluate", response_model=None)(tasks.evaluate)
    app.get("/status/{task_id:path}")(tasks.status)
    app.get("/results/{task_id:path}")(tasks.results)


class _Evaluation(BaseModel):
    """Its other fields tune KernelGYM's own checks and timing, and are ignored."""

    task_id: str = Field(min_length=1, max_length=100)
    reference_code: str = Field(min_length=1)
    kernel_code: str
    entry_point: str = Field("Model", pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,99}$")
    reference_backend: str | None = None
    workflow: Literal["kernelbench"] | None = None

    def problem(self) -> Problem:
        return Problem(id=self.task_id, name=self.entry_point, source=self.reference_code + self._alias(""))

    def submission(self) -> str:
        return self.kernel_code + self._alias("New")

    def _alias(self, suffix: str) -> str:
        return "" if self.entry_point == "Model" else f"\n\nModel{suffix} = {self.entry_point}{suffix}\n"


class _Tasks:
    def __init__(self, service: Service, scorer: Scorer, config: Config) -> None:
        self._service, self._scorer, self._config = service, scorer, config
        self._by_id: dict[str, asyncio.Task[Result]] = {}
        self._running: set[asyncio.Task[Result]] = set()
        self._started = time.monotonic()
        self._finished = 0

    async def evaluate(self, http: Request) -> Result:
        """An id that comes again names the newer task. If that is a retry, the scorer does the work only once."""
        try:
            asked = _Evaluation.model_validate_json(await http.body())
        except ValidationError as invalid:
            raise wire.not_valid(invalid.errors()) from None
        task = asyncio.create_task(self._run(asked, http.state.place.pop_all()))
        self._keep(asked.task_id, task)
        return await asyncio.shield(task)

    async def status(self, task_id: str) -> Result:
        result = await self.results(task_id)
        return {key: result.get(key) for key in ("task_id", "status", "error_message")}

    async def results(self, task_id: str) -> Result:
        if (task := self._by_id.get(task_id)) is None:
            raise HTTPException(404, f"No such task. The latest {KEPT_RESULTS} are kept.")
        return task.result() if task.done() else {"task_id": task_id, "status": "processing"}

    def health(self, in_service: bool) -> dict[str, Any]:
        device = self._scorer.device
        return {
            "status": "healthy" if in_service else "unhealthy",
            "timestamp": _now(),
            "gpu_status": {
                name: {"name": device.name, "state": state} for name, state in self._scorer.device_states().items()
            },
            "queue_status": {"processing": len(self._running), "completed": self._finished},
            "memory_usage": {},
            "active_tasks": len(self._running),
            "total_processed": self._finished,
            "uptime": time.monotonic() - self._started,
        }

    def _keep(self, task_id: str, task: asyncio.Task[Result]) -> None:
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        self._by_id.pop(task_id, None)
        self._by_id[task_id] = task
        finished = (name for name, each in self._by_id.items() if each.done())
        for name in list(itertools.islice(finished, max(0, len(self._by_id) - KEPT_RESULTS))):
            del self._by_id[name]

    async def _run(self, asked: _Evaluation, place: contextlib.ExitStack) -> Result:
        submitted_at, start = _now(), time.monotonic()
        with place:
            try:
                result = _result(await self._score(asked))
            except KernelBenchEnvError as error:
                result = _failure(str(error), "VALIDATION_ERROR" if isinstance(error, InputError) else "SYSTEM_ERROR")
        self._finished += 1
        times = {"submitted_at": submitted_at, "completed_at": _now(), "processing_time": time.monotonic() - start}
        return {"task_id": asked.task_id} | result | times

    async def _score(self, asked: _Evaluation) -> Verdict:
        if "compile" in (asked.reference_backend or "").lower() and self._config.env.baseline == "eager":
            raise InputError("reference_backend asks for torch.compile. Start the scorer with --env.baseline compile.")
        verdict = await self._scorer.score(asked.problem(), asked.submission())
        self._service.counts.count(verdict)
        return redacted(verdict, self._config)


def _result(verdict: Verdict) -> Result:
    if verdict.status is Status.UNSCORED:
        return _failure(verdict.feedback, "SYSTEM_ERROR")
    correct = verdict.status is Status.CORRECT
    shown = verdict.model_dump(mode="json", include={"status", "feedback", "device", "own_speedup", "hotspots"})
    return {
        "status": "completed",
        "compiled": verdict.status not in (Status.NO_CODE, Status.COMPILE_ERROR),
        "correctness": correct,
        "decoy_kernel": verdict.status in _DECOYS,
        "reference_runtime": verdict.reference_ms,
        "kernel_runtime": verdict.kernel_ms,
        "speedup": verdict.speedup or 0.0,
        "metadata": shown | _coverage(verdict),
        "error_message": None if correct else verdict.feedback,
        "error_code": _ERROR_CODES.get(verdict.status),
    }


def _coverage(verdict: Verdict) -> dict[str, float]:
    """Clients pay for the ratio of these times. It is `own_share`, which a kernel cannot raise by being slow."""
    if verdict.own_share is None or verdict.kernel_ms is None:
        return {}
    total_us = 1000 * verdict.kernel_ms
    return {
        "custom_kernel_cuda_time_in_profiling_us": verdict.own_share * total_us,
        "total_kernel_run_time_in_profiling_us": total_us,
        # Verdicts count no launches, so all of its own kernels are one, beside the operators that it left to torch.
        "num_custom_kernels": 1,
        "num_total_kernels": 1 + len(verdict.left_to_torch),
    }


def _failure(message: str, code: str) -> Result:
    unknown = dict.fromkeys(
        ("compiled", "correctness", "decoy_kernel", "reference_runtime", "kernel_runtime", "speedup")
    )
    return {"status": "failed", **unknown, "metadata": {}, "error_message": message, "error_code": code}


def _now() -> str:
    return datetime.now(UTC).isoformat()
