"""Choosing among a Triton kernel's configurations on the device, in a few launches where Triton takes 125 ms for each.

The first round loads the kernels. Other runners may be at work meanwhile, so the later rounds wait for a quiet device.
A configuration is out when it is behind twice in a row, but in the second round only if by far. A long launch is dear
and steady, so the first one asks for quiet at once, and each one after it is not repeated.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

TIE, MOST_ROUNDS = 1.005, 5
FAR_BEHIND = 1.15  # only this puts one out in the first quiet round, whose first turn can be several percent slow
SHORT_MS, SHORT_LAUNCHES, LONG_MS = 1.0, 3, 20.0
HEAD_START_MS, CYCLES_PER_MS = 0.2, 2_000_000


def replace_tuning(await_quiet: Callable[[], None]) -> None:
    from triton.runtime import Autotuner

    prune, bench = Autotuner.prune_configs, Autotuner._bench

    def enter(tuner: Any, keywords: Any) -> Any:
        tuner.entrants = list(dict.fromkeys(prune(tuner, keywords)))  # a second copy would overwrite its rank
        return tuner.entrants

    def rank(tuner: Any, /, *args: Any, config: Any, **keywords: Any) -> list[float]:
        """The autotuner asks for one after another. All is decided when it asks for the first."""
        if entrants := vars(tuner).pop("entrants", None):
            turns = [partial(bench, tuner, *args, config=each, **keywords) for each in entrants]
            tuner.winner = entrants[winner(turns, await_quiet)]
        return [0.0 if config is vars(tuner).get("winner") else math.inf] * 3

    Autotuner.prune_configs, Autotuner._bench, Autotuner.do_bench = enter, rank, staticmethod(_turn)


def winner(turns: Sequence[Callable[[], Sequence[float]]], await_quiet: Callable[[], None]) -> int:
    """Each gives its milliseconds, and then an estimate without the host's. Both are infinite if it cannot launch."""
    least = dict.fromkeys(range(len(turns)), math.inf)
    was_behind: set[int] = set()
    known: dict[int, float] = {}
    is_quiet = False

    def time(n: int, played: int) -> float:
        """A first turn has only the estimate, which does not count towards its least time."""
        nonlocal is_quiet
        if played:
            return known[n] if n in known else turns[n]()[0]
        if LONG_MS < (estimate := turns[n]()[1]) < math.inf:
            if is_quiet:
                known[n] = estimate
            else:
                await_quiet()
                is_quiet = True
        return estimate

    for played in range(MOST_ROUNDS):
        if len(least) == 1:
            break
        if played == 1 and not is_quiet:
            await_quiet()
        times = {n: time(n, played) for n in least}
        best_ms = min(times.values())
        behind = {n for n, ms in times.items() if ms > TIE * best_ms}
        if played:
            out = {n for n in behind & was_behind if played > 1 or times[n] > FAR_BEHIND * best_ms}
            least = {n: min(least[n], ms) for n, ms in times.items() if n not in out}
            if played > 1 and behind == was_behind:
                break
        was_behind = behind & least.keys()
    return min(least, key=least.__getitem__)


def _turn(launch: Callable[[], object], **_: Any) -> tuple[float, float]:
    ms, estimate = _timed(launch)
    if estimate < SHORT_MS:
        ms = estimate = min(ms, *(_timed(launch)[0] for _ in range(SHORT_LAUNCHES)))
    return ms, estimate


def _timed(launch: Callable[[], object]) -> tuple[float, float]:
    """From a cold cache, with and without the time for which the device may have waited for the host."""
    import torch

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.empty(256 << 20, dtype=torch.int8, device="cuda").zero_()
    torch._C._cuda_sleep(int(HEAD_START_MS * CYCLES_PER_MS))
    start.record()
    started = perf_counter()
    launch()
    end.record()
    waited_ms = max(0.0, (perf_counter() - started) * 1000 - HEAD_START_MS)
    torch.cuda.synchronize()
    ms: float = start.elapsed_time(end)
    return ms, ms - waited_ms
