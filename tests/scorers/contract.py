"""What every back end must do. Each one's test file subclasses `Contract`, and gives it a `back_end` fixture."""

import asyncio
import contextlib
import secrets
import signal
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import pytest

from kernelbench_env.config import ScoringSettings
from kernelbench_env.languages import BUNDLED
from kernelbench_env.scorers import Scorer
from kernelbench_env.verdict import Status
from tests.support.kernels import SQUARE
from tests.support.processes import named

PROBLEM = SQUARE
GOOD = BUNDLED["cpp"].canary()[1]  # which every scorer has built by the time that it starts
FORWARD = "    def forward(self, x):\n"
BUILT_LATE = GOOD.replace("extension = load_inline", "build = lambda: load_inline").replace("extension.", "build().")
STATUSES = {
    f"Here it is.\n```python\n{GOOD}```\nDone \ud800.": Status.CORRECT,
    BUILT_LATE: Status.CORRECT,
    GOOD.replace(".to(x.dtype)", ".neg()"): Status.WRONG,
    GOOD.replace("x.numel();", "x.numel()"): Status.COMPILE_ERROR,
    GOOD.replace(FORWARD, f"{FORWARD}        __import__('os').abort()\n"): Status.RUNTIME_ERROR,
    GOOD.replace("extension.run(x.float())", "(x * x + 1)"): Status.NO_KERNEL,
    "I cannot do this.": Status.NO_CODE,
}


@dataclass
class BackEnd:
    scorer: Scorer
    # Where to look for the runner whose worker is to be killed, and how to kill that.
    host: psutil.Process
    kill_worker: Callable[[], object]


def settings_for(cache_dir, **values):
    """With a deadline so far off that only a cancellation can end a sleeping kernel."""
    return ScoringSettings(devices="cpu", cache_dir=cache_dir, run_timeout=3600, **values)


def sleeper(name):
    """A correct solution whose first call sleeps until SIGUSR1, in a process that takes the given name."""
    pause = (
        "        if not hasattr(self, 'woken'):\n"
        "            import ctypes, signal, time\n"
        "            self.woken = []\n"
        "            signal.signal(signal.SIGUSR1, lambda *_: self.woken.append(True))\n"
        f"            ctypes.CDLL(None).prctl(15, b'{name}', 0, 0, 0)\n"
        "            while not self.woken:\n"
        "                time.sleep(0.01)\n"
    )
    return GOOD.replace(FORWARD, FORWARD + pause)


def fresh():
    """A correct solution that no scorer remembers."""
    return f"{GOOD}\nunique = {secrets.randbits(64)}\n"


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


async def until(condition):
    async with asyncio.timeout(300):
        while not (value := condition()):
            await asyncio.sleep(0.05)
    return value


async def wake_the_others(name, spared, scoring):
    """Wakes every sleeper but one until the scoring is done. Noisy timing can start more of them."""

    def wake():
        for runner in set(named(name)) - {spared}:
            with contextlib.suppress(psutil.NoSuchProcess):
                runner.send_signal(signal.SIGUSR1)
        return scoring.done()

    await until(wake)


class Contract:
    async def test_equal_submissions_get_equal_statuses(self, back_end):
        scorer = back_end.scorer
        verdicts = await asyncio.gather(*(scorer.score(PROBLEM, completion) for completion in STATUSES))
        assert [verdict.status for verdict in verdicts] == list(STATUSES.values()), verdicts
        assert {(verdict.device, verdict.protocol) for verdict in verdicts} == {(scorer.device.name, "strict")}
        assert verdicts[0].speedup > 0 and "error" in verdicts[3].feedback

    async def test_a_broken_problem_is_unscored_and_unfit(self, back_end):
        broken = PROBLEM.model_copy(update={"source": PROBLEM.source.replace("x * x + 1", "x.missing")})
        assert (await back_end.scorer.score(broken, GOOD)).status is Status.UNSCORED
        assert not (await back_end.scorer.audit(broken)).trainable
        assert (await back_end.scorer.audit(PROBLEM)).trainable

    async def test_it_reports_its_devices(self, back_end):
        scorer = back_end.scorer
        assert (scorer.device.kind, scorer.device.language) == ("cpu", "cpp")
        assert len(scorer.device_states()) == scorer.device.count == scorer.metrics()["devices_in_service"]
        assert set(scorer.device_states().values()) <= {"idle", "busy"}
        assert {"verdicts", "queue_depth", "device_busy_share"} <= scorer.metrics().keys()

    async def test_cancelling_ends_the_kernel(self, back_end):
        name = secrets.token_hex(6)
        call = asyncio.create_task(back_end.scorer.score(PROBLEM, sleeper(name)))
        runner, *_ = await until(lambda: named(name))
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        await until(lambda: not runner.is_running())
        assert back_end.scorer.metrics()["in_flight"] == 0
        assert (await back_end.scorer.score(PROBLEM, fresh())).status is Status.CORRECT

    async def test_a_killed_worker_loses_and_doubles_no_verdict(self, back_end):
        scorer, name = back_end.scorer, secrets.token_hex(6)
        before = scorer.metrics()["verdicts"]
        completions = [sleeper(name), sleeper(name).replace(".to(x.dtype)", ".neg()")]
        calls = asyncio.gather(*(scorer.score(PROBLEM, completion) for completion in completions))
        doomed, *_ = await until(lambda: named(name, back_end.host))
        back_end.kill_worker()
        await wake_the_others(name, doomed, calls)
        verdicts = await calls
        assert [verdict.status for verdict in verdicts] == [Status.CORRECT, Status.WRONG], verdicts
        assert scorer.metrics()["verdicts"] == before + 2
        assert scorer.metrics()["in_flight"] == 0
