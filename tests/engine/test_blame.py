"""What the host does is not held against a submission, and a submission that imitates it earns nothing."""

import asyncio
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from kernelbench_env.engine import dispatch, host
from kernelbench_env.judge import runners
from kernelbench_env.verdict import Status
from tests.scorers.contract import GOOD, fresh, sleeper, until, wake_the_others
from tests.support.faults import cut
from tests.support.kernels import SQUARE, square_solution
from tests.support.processes import named


async def scored_despite(scorer, fault):
    """Calls `fault` with the first runner of a correct solution, in the middle of a call."""
    name = os.urandom(6).hex()
    scoring = asyncio.create_task(scorer.score(SQUARE, sleeper(name)))
    [first] = await until(lambda: named(name))
    await fault(first)
    await wake_the_others(name, first, scoring)
    return await scoring


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGINT", "SIGSTOP"])
async def test_a_runner_that_gets_a_signal_from_outside_is_replaced(scorer, name):
    async def send(runner):
        runner.send_signal(signal.Signals[name])

    assert (await scored_despite(scorer, send)).status is Status.CORRECT


async def test_time_in_which_the_judge_was_stopped_is_not_the_submissions(scorer):
    async def stop_the_judge(_):
        judge = psutil.Process(scorer._pool._links["cpu"]._process.pid)
        # On their shared core, the runner can begin its call before the judge has begun to wait for it.
        await until(lambda: judge.status() == psutil.STATUS_SLEEPING)
        judge.suspend()
        await asyncio.sleep(runners.HELD_UP_SECONDS + 0.5)
        judge.resume()

    assert (await scored_despite(scorer, stop_the_judge)).status is Status.CORRECT


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("os.kill(os.getpid(), 9)", Status.RUNTIME_ERROR),
        ("os.kill(os.getpid(), 19)", Status.TIMEOUT),
        ("os.remove(__file__); 1 / 0", Status.RUNTIME_ERROR),
    ],
)
async def test_a_submission_that_does_it_to_itself_fails_and_that_is_not_remembered(scorer, line, status):
    code, before = square_solution(f"import os; {line}"), scorer.metrics()
    assert [(await scorer.score(SQUARE, code)).status for _ in range(2)] == [status] * 2
    assert scorer.metrics()["retries"] == before["retries"] + 2 * (dispatch.ATTEMPTS - 1)
    assert scorer.metrics()["verdicts_reused"] == before["verdicts_reused"]


@pytest.mark.parametrize("line", ["x = '\0'", "x = " + "-" * 100_000 + "1", "x = " + "(" * 500 + ")" * 500], ids=len)
async def test_python_that_cannot_be_compiled_is_a_compile_error(scorer, line):
    assert (await scorer.score(SQUARE, f"{GOOD}\n{line}\n")).status is Status.COMPILE_ERROR


@pytest.mark.parametrize("when", ["before", "while it waits for the device"])
async def test_a_library_that_was_cut_short_is_built_again(scorer, monkeypatch, when):
    code, run, cuts = GOOD.replace("auto y", f"/* {os.urandom(8).hex()} */ auto y"), scorer._pool.run, []

    async def run_and_cut(job):
        if when != "before" and not cuts:
            cuts.append(cut(Path(job.extensions[0].path), 0))
        result = await run(job)
        if not cuts:
            cuts.append(cut(Path(job.extensions[0].path), 0))
        return result

    monkeypatch.setattr(scorer._pool, "run", run_and_cut)
    assert [(await scorer.score(SQUARE, f"{code}# {n}")).status for n in range(2)] == [Status.CORRECT] * 2


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
async def test_a_fork_server_that_was_lost_while_idle_costs_no_try(scorer, name):
    retries, server = scorer.metrics()["retries"], psutil.Process(scorer._machine._server._process.pid)
    server.send_signal(signal.Signals[name])
    await until(lambda: server.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED))
    assert (await scorer.score(SQUARE, fresh())).status is Status.CORRECT
    assert scorer.metrics()["retries"] == retries


async def test_a_cleaner_may_remove_the_fork_servers_folder(scorer):
    shutil.rmtree(psutil.Process(scorer._machine._server._process.pid).cmdline()[-1])
    assert [(await scorer.score(SQUARE, fresh())).status for _ in range(2)] == [Status.CORRECT] * 2


async def test_a_scout_that_hangs_leaves_the_default_threads_to_others(scorer, monkeypatch):
    hangs = f"import ctypes, time; ctypes.CDLL(None).prctl(15, b'scout', 0, 0, 0); time.sleep(600)\n{GOOD}"
    with ThreadPoolExecutor(1) as only:
        monkeypatch.setattr(asyncio.get_running_loop(), "_default_executor", only)
        scoring = asyncio.create_task(scorer.score(SQUARE, hangs))
        await until(lambda: named("scout"))
        assert (await scorer.score(SQUARE, "No code.")).status is Status.NO_CODE
        assert named("scout")
        scoring.cancel()
        await until(lambda: not named("scout"))


@pytest.mark.parametrize(
    ("line", "short", "said"),
    [
        ("os.kill(os.getpid(), 9)", "LEAST_MEMORY_BYTES", "out of memory"),
        ("raise OSError(28, 'No space left on device')", "MIN_FREE_BYTES", "is full"),
    ],
)
async def test_a_failure_on_a_host_that_stays_short_is_unscored(scorer, monkeypatch, line, short, said):
    monkeypatch.setattr(host, short, 1 << 60)
    monkeypatch.setattr(host, "LOOKS", 1)
    monkeypatch.setattr(dispatch, "RETRY_SECONDS", 0)
    verdict = await scorer.score(SQUARE, square_solution(f"import os; {line}"))
    assert verdict.status is Status.UNSCORED and said in verdict.feedback
