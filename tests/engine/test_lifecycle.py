"""The local scorer when things go wrong around a submission."""

import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from kernelbench_env.cli import main
from kernelbench_env.config import ScoringSettings
from kernelbench_env.confinement import write_file
from kernelbench_env.engine import judge_process
from kernelbench_env.engine.devices import Gpu, choose_gpus
from kernelbench_env.engine.judge_pool import JobResult
from kernelbench_env.errors import HostError, InputError
from kernelbench_env.judge.jobs import Fault, Stage
from kernelbench_env.scorers import open_scorer
from kernelbench_env.verdict import Status
from tests.support.commands import flags
from tests.support.kernels import SQUARE, make_problem, square_solution
from tests.support.processes import descendants, named

NAME_ITSELF = "import ctypes, time; ctypes.CDLL(None).prctl(15, b'stuck', 0, 0, 0)"
HANGS = f"{NAME_ITSELF}; time.sleep(600)"


async def eventually(condition):
    async with asyncio.timeout(300):
        while not (result := condition()):
            await asyncio.sleep(0.02)
    return result


def judge_of(scorer):
    return psutil.Process(scorer._pool._links["cpu"]._process.pid)


async def test_cancelling_ends_the_runner_and_frees_the_device(scorer):
    running, queued = (asyncio.create_task(scorer.score(SQUARE, square_solution(HANGS))) for _ in range(2))
    await eventually(lambda: named("stuck"))
    restarts = scorer.metrics()["judge_restarts"]
    running.cancel()
    queued.cancel()
    assert (await scorer.score(SQUARE, square_solution())).status is Status.CORRECT
    assert not named("stuck")
    assert scorer.metrics()["judge_restarts"] == restarts


async def test_identical_submissions_are_scored_once(scorer):
    code, reused = square_solution(), scorer.metrics()["verdicts_reused"]
    leaving = asyncio.create_task(scorer.score(SQUARE, code))
    staying = asyncio.gather(scorer.score(SQUARE, code), scorer.score(SQUARE, f"Here:\n```python\n{code}```"))
    await eventually(lambda: scorer.metrics()["in_flight"] == 3)
    leaving.cancel()
    first, second = await staying
    assert first.status is Status.CORRECT
    assert first == second == await scorer.score(SQUARE, code)
    assert scorer.metrics()["verdicts_reused"] == reused + 3
    assert first.stage_seconds == {}


async def test_a_verdict_says_where_its_time_went(scorer):
    verdict = await scorer.score(SQUARE, square_solution())
    assert set(verdict.stage_seconds) == {"import", "build", "queue", "reference", "start", "check", "time"}


async def test_a_submission_that_twice_brings_down_the_judge_is_blamed_and_the_next_is_not(scorer):
    scoring = asyncio.create_task(scorer.score(SQUARE, square_solution(HANGS)))
    for _ in range(2):
        [runner] = await eventually(lambda: named("stuck"))
        judge_of(scorer).kill()
        await eventually(lambda: not runner.is_running())  # noqa: B023
    verdict = await scoring
    assert (verdict.status, verdict.feedback) == (Status.RUNTIME_ERROR, "Running it brought down the grader twice.")
    assert (await scorer.score(SQUARE, square_solution())).status is Status.CORRECT


async def test_the_judges_own_shortage_is_retried_and_never_blamed(scorer, monkeypatch):
    jobs = []

    async def run_out_of_memory(job):
        jobs.append(job)
        return JobResult(Fault("out of memory", fatal=True, shortage=True), Stage(submission=True), True, 0.0)

    monkeypatch.setattr(scorer._pool, "run", run_out_of_memory)
    assert (await scorer.score(SQUARE, square_solution())).status is Status.UNSCORED
    assert len(jobs) == 3


async def test_an_audit_that_we_failed_to_finish_is_not_remembered(scorer, monkeypatch):
    async def run_out_of_memory(job):
        return JobResult(Fault("out of memory", fatal=True, shortage=True), Stage(), True, 0.0)

    problem = SQUARE.model_copy(update={"source": f"{SQUARE.source}\n# {os.urandom(8).hex()}\n"})
    with monkeypatch.context() as patch:
        patch.setattr(scorer._pool, "run", run_out_of_memory)
        audit = await scorer.audit(problem)
    assert "out of memory" in audit.reason and not audit.conclusive
    assert (await scorer.audit(problem)).trainable


async def test_a_reference_that_failed_once_is_audited_again(scorer):
    name = os.urandom(8).hex()
    problem = make_problem("return x * 2", init=f"open({name!r}).close()")
    assert not (await scorer.audit(problem)).trainable
    write_file(scorer._pool._links["cpu"]._folder, name, b"")
    assert (await scorer.audit(problem)).trainable


async def test_an_unforeseen_error_in_the_pool_leaves_no_call_waiting(cache_dir, monkeypatch):
    async def no_threads(label):
        raise RuntimeError("can't start new thread")

    async with open_scorer(ScoringSettings(devices="cpu", cache_dir=cache_dir)) as scorer:
        monkeypatch.setattr(scorer._pool, "_start_judge", no_threads)
        judge_of(scorer).kill()
        with pytest.raises(HostError, match="No scoring device is left"):
            await asyncio.wait_for(scorer.score(SQUARE, square_solution()), 120)


async def test_inputs_that_crash_the_reference_are_skipped_from_then_on(scorer):
    problem = make_problem("x.min() < 0 and __import__('os').abort(); return x * x + 1", "torch.rand(1 << 16)")
    assert (await scorer.score(problem, square_solution())).status is Status.CORRECT


async def test_a_problems_first_submission_fares_as_its_later_ones_do(scorer):
    problem = make_problem("return x[:8] if x.min() < 0 else x * x + 1", "torch.rand(1 << 16)")
    assert {(await scorer.score(problem, square_solution())).status for _ in range(4)} == {Status.UNSCORED}


async def test_deadlines_leave_out_queueing_and_closing_leaves_no_process(cache_dir):
    before = set(psutil.Process().children(recursive=True))
    async with open_scorer(ScoringSettings(devices="cpu", run_timeout=3, cache_dir=cache_dir)) as scorer:
        hangs = asyncio.gather(*(scorer.score(SQUARE, square_solution(HANGS)) for _ in range(2)))
        await eventually(lambda: named("stuck"))
        good = await scorer.score(make_problem("return x * x + 1"), square_solution())  # not their sibling
        assert [verdict.status for verdict in await hangs] == [Status.TIMEOUT] * 2
        assert good.status is Status.CORRECT
        assert good.stage_seconds["queue"] > 3
    left = set(psutil.Process().children(recursive=True)) - before
    assert [process.cmdline() for process in left] == []
    with pytest.raises(HostError, match="closed"):
        await scorer.score(SQUARE, square_solution())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
async def test_a_signal_leaves_no_process_and_no_folder(tmp_path, cache_dir, number):
    (tmp_path / "problem.py").write_text(SQUARE.source)
    (tmp_path / "answer.py").write_text(square_solution(f"__import__('subprocess').Popen(['sleep', '600']); {HANGS}"))
    command = [sys.executable, "-m", "kernelbench_env", "score", "problem.py", "answer.py"]
    with subprocess.Popen([*command, *flags(devices="cpu", cache_dir=cache_dir)], cwd=tmp_path) as process:
        root = psutil.Process(process.pid)
        [runner] = await eventually(lambda: named("stuck", root))
        [judge] = descendants(lambda each: judge_process.__name__ in each.cmdline(), root)
        tree = root.children(recursive=True)
        folders = {runner.cwd(), runner.parent().cmdline()[-1], judge.cwd()}
        process.send_signal(number)
        assert await asyncio.to_thread(process.wait) != 0
    await eventually(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in tree))
    assert not any(map(os.path.exists, folders))


@pytest.mark.parametrize(
    ("answer", "status"),
    [("word " * 500_000, Status.NO_CODE), ("class ModelNew: pass\n" + "x = 1\n" * 50_000, Status.COMPILE_ERROR)],
    ids=["answer", "code"],
)
async def test_input_past_a_size_limit_is_refused_by_name(scorer, answer, status):
    verdict = await scorer.score(SQUARE, answer)
    assert verdict.status is status
    assert "characters" in verdict.feedback


async def test_sources_that_change_at_every_import_are_built_a_bounded_number_of_times(scorer):
    code = square_solution().replace('load_inline("canary", ', 'load_inline("canary", f"// {time.time()}" + ')
    assert (await scorer.score(SQUARE, f"import time\n{code}")).status is Status.CORRECT


def test_doctor_names_a_missing_compiler(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CXX", str(tmp_path / "no-such-compiler"))
    assert main(["doctor", *flags(devices="cpu", cache_dir=tmp_path)]) == 1
    assert "install g++" in capsys.readouterr().out


def test_auto_takes_the_idle_gpus_and_never_swaps_a_device_silently():
    idle, busy = Gpu("cuda:0", "GPU-a", "9.0", 0), Gpu("cuda:1", "GPU-b", "9.0", 40 << 30)
    assert choose_gpus(ScoringSettings(), [idle, busy]) == [idle]
    assert choose_gpus(ScoringSettings(devices="cuda:1"), [idle, busy]) == [busy]
    assert choose_gpus(ScoringSettings(), []) == choose_gpus(ScoringSettings(language="cpp"), [idle]) == []
    for settings, visible, message in [
        ({}, [busy], "Every GPU is in use"),
        ({"devices": "cuda:2"}, [idle], "cuda:2 not found"),
        ({"language": "triton"}, [], "needs an NVIDIA GPU"),
        ({"language": "cuda", "devices": "cpu"}, [idle], "cannot run with devices: cpu"),
    ]:
        with pytest.raises((HostError, InputError), match=message):
            choose_gpus(ScoringSettings(**settings), visible)
