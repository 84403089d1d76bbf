"""The asyncio face of building. It never imports torch, and all that blocks runs in threads.

Invariants: at most `workers` submissions compile at a time; identical requests in flight share one build, which
stops when the last of them is cancelled; a cancelled call returns only when its compilers are gone; a fault of the
host is a HostError and is never cached.
"""

import asyncio
import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from kernelbench_env.compiler import diagnostics
from kernelbench_env.compiler.cache import Entry
from kernelbench_env.compiler.pipeline import Pipeline
from kernelbench_env.compiler.request import BuildRequest, inline_request
from kernelbench_env.compiler.toolchain import Toolchain, probe
from kernelbench_env.compiler.workshop import BuildJob, Stopped
from kernelbench_env.errors import HostError
from kernelbench_env.system.tasks import SharedCalls, run_all

T = TypeVar("T")

_KNOWN_GOOD = "torch::Tensor same(torch::Tensor x)"
_SPARE_THREADS = 16  # for preparation and cache reads, which must not queue behind builds


@dataclass(frozen=True)
class Built:
    path: Path
    module_name: str
    fast: bool
    cached: bool
    seconds: float
    cpu_seconds: float
    imports: frozenset[str]  # the library's undefined dynamic symbols, mangled
    digest: str


@dataclass(frozen=True)
class BuildFailure:
    message: str
    timed_out: bool
    seconds: float
    fast: bool = False
    cached: bool = False
    cpu_seconds: float = 0.0


@dataclass(frozen=True)
class _Obtained:
    entry: Entry | None  # None after a timeout
    cached: bool
    seconds: float = 0.0
    cpu_seconds: float = 0.0


class Builder:
    def __init__(
        self, cache_dir: Path, *, capability: str | None, workers: int, cache_bytes: int, fast: bool = True
    ) -> None:
        self._folder = cache_dir.absolute()
        self.capability = capability
        """Of the GPU that it builds for, or None."""
        self._cache_bytes = cache_bytes
        self._fast = fast
        self._slots = asyncio.Semaphore(workers)
        self._preparing = asyncio.Semaphore(max(workers, 2))
        self._threads = ThreadPoolExecutor(workers + _SPARE_THREADS, thread_name_prefix="build")
        self._pipeline: Pipeline | None = None
        self._in_flight = SharedCalls[Any]()
        self._counts: Counter[str] = Counter()
        self._cpu_seconds = 0.0
        self._prepare_seconds = 0.0
        self._cores: set[int] = set()

    def keep_off(self, cores: set[int]) -> None:
        """For later builds, unless that leaves no core."""
        self._cores = os.sched_getaffinity(0) - cores

    @property
    def toolchain(self) -> Toolchain | None:
        """None until the host has been probed."""
        return self._pipeline.toolchain if self._pipeline else None

    async def start(self, cuda: bool) -> None:
        """Makes what builds share, and refuses a host that cannot build a known-good extension."""
        pipeline = await self._probed()
        if cuda and pipeline.toolchain.cuda is None:
            raise HostError(pipeline.toolchain.cuda_problem)
        await self._prepare(pipeline, cuda)
        if pipeline.prebuilt is not None:  # a stock build would cost a minute
            request = _known_good(cuda)
            obtained = await self._obtain(pipeline, request, float("inf"))
            if obtained.entry and obtained.entry.errors:
                pipeline.cache.forget(pipeline.key(request))
                message = diagnostics.render(obtained.entry.errors, request.files(), "")
                raise HostError(f"This host cannot build a known-good extension ({pipeline.toolchain}):\n{message}")

    async def build(self, request: BuildRequest, *, timeout: float, source: str = "") -> Built | BuildFailure:
        """`source` is the submission's Python file, whose line numbers the errors then carry."""
        pipeline = await self._probed()
        if request.with_cuda and pipeline.toolchain.cuda is None:
            if pipeline.toolchain.cuda_is_broken:
                raise HostError(pipeline.toolchain.cuda_problem)
            return BuildFailure(f"CUDA code cannot be built. {pipeline.toolchain.cuda_problem}", False, 0.0)
        request = pipeline.buildable(request)
        joined = (pipeline.key(request), timeout) in self._in_flight
        obtained = await self._obtain(pipeline, request, timeout)
        entry, cached = obtained.entry, obtained.cached or joined
        cpu_seconds = 0.0 if cached else obtained.cpu_seconds
        self._cpu_seconds += cpu_seconds
        self._counts.update(requests=1, cached=int(cached), timeouts=int(entry is None))
        if entry is None:
            message = f"The build did not finish within {timeout:g} s."
            return BuildFailure(message, True, obtained.seconds, cpu_seconds=cpu_seconds)
        self._counts.update(
            compiled=int(not cached), fast=int(entry.fast and not cached), failed=int(bool(entry.errors))
        )
        if entry.errors:
            message = await self._in_thread(lambda job: diagnostics.render(entry.errors, request.files(), source))
            return BuildFailure(message, False, obtained.seconds, entry.fast, cached, cpu_seconds)
        path = pipeline.cache.library(pipeline.key(request))
        return Built(
            path, request.module_name, entry.fast, cached, obtained.seconds, cpu_seconds, entry.imports, entry.digest
        )

    async def build_library(self, source: str) -> Path:
        """Builds a trusted C++ file of ours against libtorch, for ctypes."""
        pipeline = await self._probed()
        return await self._in_flight.call(
            source, lambda: self._in_thread(lambda job: pipeline.build_library(job, source))
        )

    def close(self) -> None:
        """Ends the idle threads, which would keep a container, and its GPU, alive."""
        self._threads.shutdown(wait=False)

    def metrics(self) -> dict[str, float]:
        counts = self._counts
        return {
            "build/requests": counts["requests"],
            "build/failures": counts["failed"],
            "build/timeouts": counts["timeouts"],
            "build/queued": counts["queued"],
            "build/running": counts["running"],
            "build/cache_hit_share": counts["cached"] / max(counts["requests"], 1),
            "build/fast_path_share": counts["fast"] / max(counts["compiled"], 1),
            "build/cpu_seconds": self._cpu_seconds,
            "build/prepare_seconds": self._prepare_seconds,
        }

    async def _probed(self) -> Pipeline:
        def make(job: BuildJob) -> Pipeline:
            toolchain = probe(job, self._folder / "toolchains", self.capability)
            return Pipeline(self._folder, toolchain, self._cache_bytes, self._fast)

        if self._pipeline is None:
            pipeline = await self._in_flight.call("probe", lambda: self._in_thread(make))
            self._pipeline = self._pipeline or pipeline
        return self._pipeline

    async def _prepare(self, pipeline: Pipeline, cuda: bool) -> None:
        async def step(work: Callable[[BuildJob], object]) -> None:
            async with self._preparing:
                await self._in_thread(work)

        async def steps() -> None:
            started = time.monotonic()
            await run_all(map(step, pipeline.prebuilt.steps(cuda) if pipeline.prebuilt else ()))
            self._prepare_seconds += time.monotonic() - started

        await self._in_flight.call(("prepare", cuda), steps)

    async def _obtain(self, pipeline: Pipeline, request: BuildRequest, timeout: float) -> _Obtained:
        key = pipeline.key(request)

        def compile_(job: BuildJob) -> _Obtained:
            try:
                entry: Entry | None = pipeline.build(job, request)
            except Stopped:
                entry = None
            return _Obtained(entry, False, job.seconds, job.cpu_seconds)

        async def look_up_or_compile() -> _Obtained:
            if entry := await self._in_thread(lambda job: pipeline.cache.get(key)):
                return _Obtained(entry, cached=True)
            with self._counting("queued"):
                await self._slots.acquire()
            try:
                with self._counting("running"):
                    return await self._in_thread(compile_, timeout)
            finally:
                self._slots.release()

        return await self._in_flight.call((key, timeout), look_up_or_compile)

    @contextlib.contextmanager
    def _counting(self, gauge: str) -> Iterator[None]:
        self._counts[gauge] += 1
        try:
            yield
        finally:
            self._counts[gauge] -= 1

    async def _in_thread(self, work: Callable[[BuildJob], T], timeout: float = float("inf")) -> T:
        job = BuildJob(timeout)

        def on_our_cores() -> T:
            with contextlib.suppress(OSError):  # as for no cores
                os.sched_setaffinity(0, self._cores)  # of this thread, and so of the compilers that it starts
            return work(job)

        future = asyncio.get_running_loop().run_in_executor(self._threads, on_our_cores)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            job.cancelled.set()
            await asyncio.gather(future, return_exceptions=True)
            raise
        except OSError as error:
            raise HostError(f"This host cannot build: {error}") from error


def _known_good(cuda: bool) -> BuildRequest:
    if not cuda:
        return inline_request("known_good", f"{_KNOWN_GOOD} {{ return x; }}", functions="same")
    kernel = f"__global__ void idle() {{}}\n{_KNOWN_GOOD} {{ idle<<<1, 1>>>(); return x; }}"
    return inline_request("known_good", f"{_KNOWN_GOOD};", kernel, functions="same")
