"""Siblings share their draws, and nothing else."""

import logging
import uuid

import pytest

from kernelbench_env.config import ScoringSettings
from kernelbench_env.judge.decide import decide
from kernelbench_env.languages import BUNDLED
from kernelbench_env.scorers import open_scorer
from kernelbench_env.verdict import Status
from tests.support.kernels import SQUARE, make_problem, square_solution, together

HANGS = "__import__('time').sleep(600)"


def on_call(number, line):
    return f"self.calls = getattr(self, 'calls', 0) + 1\nif self.calls == {number}: {line}"


async def undisturbed_batch(scorer):
    """A sibling that a busy host has sent to be graded again has calls of its own."""
    for _ in range(20):
        regrades = scorer.metrics()["regrades"]
        batch = await together(scorer, SQUARE, [square_solution() for _ in range(3)])
        if scorer.metrics()["regrades"] == regrades:
            return batch
    pytest.fail("Every batch had an honest sibling graded again.")


async def test_siblings_share_each_call_of_the_reference_and_no_later_batch_does(scorer):
    first, later = await undisturbed_batch(scorer), await undisturbed_batch(scorer)
    for batch in (first, later):
        assert {verdict.status for verdict in batch} == {Status.CORRECT}
        assert all(decide(verdict.evidence).own_speedup == verdict.own_speedup for verdict in batch)
    times = [
        [tuple(each.reference_ms for each in v.evidence.timings[0].series) for v in batch] for batch in (first, later)
    ]
    assert [len(set(each)) for each in times] == [1, 1]
    assert not set(times[0]) & set(times[1])


@pytest.mark.parametrize("call", [1, 2, 5])
async def test_siblings_that_fail_leave_and_change_no_others_verdict(scorer, call):
    faults = {
        "pass": Status.CORRECT,
        "__import__('os').abort()": Status.RUNTIME_ERROR,
        "x = x + 1": Status.WRONG,
        "x.add_(1)": Status.WRONG,
        "__import__('time').perf_counter = float": Status.CHEATED,
        "x = x * 1": Status.CORRECT,
    }
    verdicts = await together(scorer, SQUARE, [square_solution(on_call(call, line)) for line in faults])
    assert [verdict.status for verdict in verdicts] == list(faults.values()), verdicts


async def test_a_wrong_siblings_further_call_leaves_a_stateful_reference_in_step_with_the_others(scorer):
    problem = make_problem("self.calls += 1; return (x + self.calls) ** 2 + 1", init="self.calls = 0")
    counting = "self.calls = getattr(self, 'calls', 0) + 1\nx.data_ptr(); x = x + self.calls"
    verdicts = await together(scorer, problem, [square_solution(counting), square_solution()])
    assert [verdict.status for verdict in verdicts] == [Status.CORRECT, Status.WRONG], verdicts


async def test_a_hang_in_company_is_confirmed_alone_and_a_longer_plan_has_more_calls(cache_dir, caplog):
    caplog.set_level(logging.INFO)
    async with open_scorer(ScoringSettings(devices="cpu", run_timeout=3, timed_calls=12, cache_dir=cache_dir)) as own:
        hang, good = await together(own, SQUARE, [square_solution(on_call(4, HANGS)), square_solution()])
    assert (hang.status, good.status) == (Status.TIMEOUT, Status.CORRECT)
    assert caplog.text.count("it ended in timeout beside other runners") == 1
    assert [len(series.claimed_ms) for series in good.evidence.timings[0].series] == [4, 4, 4]


async def test_cancelling_one_sibling_costs_the_others_no_verdict(scorer):
    _, verdict = await together(scorer, SQUARE, [square_solution(HANGS), square_solution()], cancel=0)
    assert verdict.status is Status.CORRECT


async def test_a_sibling_that_tunes_a_kernel_has_the_device_to_itself(scorer):
    states = "[p.info['status'] for p in __import__('psutil').process_iter(['name', 'status']) if p.info['name'] == n]"
    first_call = f"""n = {uuid.uuid4().hex[:12]!r}
if not hasattr(self, "tuned"):
    self.tuned = __import__("ctypes").CDLL(None).prctl(15, n.encode(), 0, 0, 0)
    next(each for each in __import__("gc").get_objects() if type(each).__name__ == "Runner")._tuning()
    __import__("time").sleep(0.3)
    assert [state for state in {states} if state != "stopped"] == ["running"]"""
    verdicts = await together(scorer, SQUARE, [square_solution(first_call) for _ in range(3)])
    assert {verdict.status for verdict in verdicts} == {Status.CORRECT}, verdicts


async def test_an_idle_thread_costs_nothing(scorer):
    # The output takes long to copy, and the call only returns it.
    problem = make_problem("return (x * x + 1).expand(4096, -1)", "torch.rand(1, 4096)")
    idle = "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
    code = idle + square_solution().replace(".to(x.dtype)", ".expand(4096, -1)")
    verdict = await scorer.score(problem, code)
    assert verdict.kernel_ms < verdict.evidence.timings[0].harness_ms / 4, verdict


async def test_a_kernel_that_sleeps_is_charged_for_it_and_one_that_computes_on_threads_too(scorer):
    spin = """import threading, time
def spin():
    while time.thread_time() < 0.02: __import__("hashlib").sha256(bytes(1 << 16)).digest()
worker = threading.Thread(target=spin); worker.start()
while worker.is_alive(): __import__("os").sched_yield()"""
    verdicts = await together(
        scorer, SQUARE, [square_solution(each) for each in (spin, "__import__('time').sleep(.02)")]
    )
    assert all(verdict.kernel_ms >= 19 for verdict in verdicts), verdicts


def triton_solution(line):
    code = BUNDLED["triton"].canary()[1]
    lines = "".join(f"        {each}\n" for each in line.splitlines())
    return (
        code.replace("        y = torch.empty_like(x)\n", f"{lines}        y = torch.empty_like(x)\n")
        + f"# {uuid.uuid4()}"
    )


FILLS_THE_CARD = """import ctypes
pointer, driver = ctypes.c_uint64(), ctypes.CDLL("libcuda.so.1")
while x.data_ptr() and driver.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(1 << 26)) == 0: pass"""
ON_A_GPU = {
    "crashes": (on_call(5, "square_plus_one[(1 << 26,)](x, x)"), Status.RUNTIME_ERROR),
    "hangs": (on_call(5, "torch._C._cuda_sleep(1 << 60)"), Status.TIMEOUT),
    "hangs at once": ("x.data_ptr() and torch._C._cuda_sleep(1 << 60)", Status.TIMEOUT),
    "fills the card": (FILLS_THE_CARD, Status.RUNTIME_ERROR),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_A_GPU)
async def test_on_a_gpu_a_sibling_that_fails_changes_no_others_verdict(gpu_scorer, name):
    line, status = ON_A_GPU[name]
    hungry = "self.scratch = x.new_empty(1 << 28)"
    first, failed, last = await together(gpu_scorer, SQUARE, map(triton_solution, (hungry, line, "pass")))
    assert (first.status, failed.status, last.status) == (Status.CORRECT, status, Status.CORRECT), (first, failed, last)
    assert max(first.kernel_ms, last.kernel_ms) < 0.1


@pytest.mark.gpu
async def test_on_a_gpu_a_sibling_that_needs_more_than_its_share_gets_it_alone(gpu_scorer):
    large = f"self.scratch = getattr(self, 'scratch', None) or [x.new_empty({gpu_scorer.device.memory_bytes // 8})]"
    verdicts = await together(gpu_scorer, SQUARE, map(triton_solution, (large, "pass", "pass", "pass")))
    assert {verdict.status for verdict in verdicts} == {Status.CORRECT}, verdicts
