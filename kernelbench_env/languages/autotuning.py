"""Compiling the configurations of an autotuned Triton kernel side by side, away from the device.

A tile that can never fit takes minutes to compile before Triton finds that out, so one that takes too long is dropped.
It is marked by a file in Triton's cache, which goes with the submission to the device.
"""

import contextlib
import hashlib
import os
import re
import resource
import signal
from collections.abc import Callable, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import Any, Literal

COMPILE_SECONDS = 10  # of CPU time, for Triton and again for ptxas
LATER_TRY_SECONDS, MOST_SLOW_AGAIN = (40, 200), 2  # a loop of 300 steps, unrolled, takes about two minutes
# The shared memory that a block may have, in KiB, by compute capability. Triton checks it only at a launch.
SHARED_KIB, USUAL_SHARED_KIB = {"8.0": 163, "8.7": 163, "9.0": 227, "10.0": 227, "10.3": 227}, 99
TENSOR_MEMORY_COLUMNS = 512  # from compute capability 10.0; older cards' kernels ask for none
MOST_AT_ONCE = 8
_SHORT_OF_REGISTERS = re.compile("Insufficient registers|Register allocation failed")
Outcome = Literal["compiled", "failed", "too slow"]


def skip_dropped(cache: Path) -> None:
    from triton.runtime import Autotuner

    prune = Autotuner.prune_configs

    def without_dropped(tuner: Any, keywords: Any) -> list[Any]:
        configs = list(prune(tuner, keywords))
        return [config for config in configs if not _marker(cache, tuner, config).exists()] or configs

    Autotuner.prune_configs = without_dropped


def remembering_refusals(compiler: Callable[..., Any], cache: Path) -> Callable[..., Any]:
    """Triton caches no failure, so a tile that is short of registers would take its seconds again on the device."""
    from triton.runtime.errors import PTXASError

    @wraps(compiler)
    def compile_once(src: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(src, "hash"):  # a file's name
            return compiler(src, *args, **kwargs)
        refusal = cache / f"refused-{hashlib.sha256(f'{src.hash()} {args} {kwargs}'.encode()).hexdigest()}"
        if refusal.exists():
            raise PTXASError(refusal.read_text())
        try:
            return compiler(src, *args, **kwargs)
        except PTXASError as error:
            if _SHORT_OF_REGISTERS.search(message := str(error.error_message)):  # and not merely out of time
                with contextlib.suppress(OSError):  # as when the submission keeps its cache elsewhere
                    refusal.write_text(message)
            raise

    return compile_once


def fits(kernel: Any, capability: str) -> bool:
    """By a compiled kernel's metadata."""
    shared_bytes, columns = kernel.shared, getattr(kernel, "tmem_size", None) or 0
    return bool(shared_bytes <= SHARED_KIB.get(capability, USUAL_SHARED_KIB) << 10 and columns <= TENSOR_MEMORY_COLUMNS)


def compile_side_by_side(cache: Path, compiling: Callable[[bool], None], last_fits: Callable[[], bool]) -> None:
    """In a dry run, after `skip_dropped`. The autotuner then finds each in the cache, or meets its error again.

    One that the device could not launch counts as failed, so that no other is dropped in its favour.
    """
    from triton.runtime import Autotuner

    prune = Autotuner.prune_configs

    def compiled_first(tuner: Any, keywords: Any) -> Any:
        configs = prune(tuner, keywords)
        tuner.cache_results = False  # or the device would be given this run's choice, which rests on no timing
        compiling(True)
        calls = [partial(tuner._bench, *tuner.nargs.values(), config=config, **keywords) for config in configs]
        outcomes = _outcomes(calls)
        for config, outcome in zip(configs, outcomes, strict=True):
            if outcome == "too slow" and "compiled" in outcomes:
                _marker(cache, tuner, config).touch()
        compiling(False)
        return prune(tuner, keywords)

    def without_timing(launch: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
        launch()
        return [1.0 if last_fits() else float("inf")] * len(quantiles)

    Autotuner.prune_configs = compiled_first
    Autotuner.do_bench = staticmethod(without_timing)


def _marker(cache: Path, tuner: Any, config: Any) -> Path:
    return cache / f"dropped-{hashlib.sha256(f'{tuner.base_fn.__name__} {config}'.encode()).hexdigest()}"


def _outcomes(calls: Sequence[Callable[[], list[float]]]) -> list[Outcome]:
    """If all are slow they get longer, until one compiles. The autotuner would compile each in turn, without limit."""
    outcomes = _run_limited(calls, COMPILE_SECONDS)
    for seconds in LATER_TRY_SECONDS:
        slow = [n for n, outcome in enumerate(outcomes) if outcome == "too slow"]
        if "compiled" in outcomes or len(slow) < 2:
            break
        again = _run_limited([calls[n] for n in slow], seconds, one_will_do=True)
        for n, outcome in zip(slow, again, strict=True):
            outcomes[n] = outcome
    return outcomes


def _run_limited(calls: Sequence[Callable[[], list[float]]], seconds: int, one_will_do: bool = False) -> list[Outcome]:
    """Each in a process of its own. Those that are never started count as too slow."""
    at_once = min(MOST_AT_ONCE, len(os.sched_getaffinity(0)))
    running: dict[int, int] = {}
    outcomes: dict[int, Outcome] = {}

    def finish_one() -> None:
        pid, status, usage = os.wait4(-1, 0)
        if pid in running:
            # On a busy host, the limit can strike well before the reported time reaches it.
            killed = os.waitstatus_to_exitcode(status) in (-signal.SIGKILL, -signal.SIGXCPU)
            slow = killed or usage.ru_utime + usage.ru_stime > 0.9 * seconds
            outcomes[running.pop(pid)] = "compiled" if status == 0 else "too slow" if slow else "failed"

    for n, call in enumerate(calls):
        while len(running) == at_once or (running and _idle_cores() < 1):
            finish_one()
        ended = list(outcomes.values())
        if one_will_do and ("compiled" in ended or ended.count("too slow") >= MOST_SLOW_AGAIN):
            break
        if not (pid := os.fork()):
            try:
                resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
                os._exit(call()[0] == float("inf"))  # which is what the autotuner makes of a failure of ptxas
            finally:
                os._exit(1)
        running[pid] = n
    while running:
        finish_one()
    return [outcomes.get(n, "too slow") for n in range(len(calls))]


def _idle_cores() -> int:
    """At this moment. A confined process cannot lower its priority, so it must not crowd a judge off its core."""
    runnable = Path("/proc/loadavg").read_text().split()[3].partition("/")[0]
    return (os.cpu_count() or 1) - int(runnable)
